"""The tests that run only with `--slow`, so that the default run fits into CI's 25 minutes.

Each repeats a check of the default run, or of `.ci/run`, with a further peer, store or option.
"""

import re

_PATTERNS = (
    r"client/test_commands.py::test_demo_resumes",
    r"client/test_filesystem.py::TestAbstractSuite::test_(copy|put)_glob_edge_cases",
    r"client/test_filesystem.py::TestAbstractSuite::test_get_glob_edge_cases",
    r"client/test_filesystem.py::test_recursive_put_and_get_report_progress\[globus",
    r"client/test_remote_file.py::test_(early_eof|read_never_returns).*\[globus-.*streaming",
    r"client/test_remote_file.py::test_random_seeks_and_reads_match_local_file\[globus-options[12]",
    r"concurrency/test_linearizability.py::.*\[(minio|nginx|xrootd)\]",
    r"concurrency/test_linearizability.py::.*\[posix-tmpfs\]",
    r"dsi_plugins/test_fsspec.py::TestCacheChain",
    r"dsi_plugins/test_s3_conformance.py::TestRcloneS3",
    r"dsi_plugins/test_s3_conformance.py::TestSeaweedFS",
    r"dsi_plugins/test_s3_stores.py::test_probe_and_upload_leave_no_other_version\[.*SeaweedFS",
    r"dsi_plugins/test_webdav_conformance.py::TestRcloneWebDav",
    r"examples/test_router_dsi.py::TestRouter",
    r"faults/test_real_clients.py::test_df_resumes_copy_after_crash\[-p 2",
    r"faults/test_real_clients.py::test_rst_resumes_after_source_crash\[striped",
    r"faults/test_real_clients.py::test_rst_resumes_overwrite.*\[globus--p",
    r"faults/test_upload_restart.py::test_striped_upload_resumes_after_crash\[kill_front_end",
    r"frontend/events/test_butler.py::.*\[https\]",
    r"frontend/events/test_events.py::test_crash_around_publish.*-all-False",
    r"interop/test_backends.py::test_download_from_tls_or_ssh_store_resumes",
    r"interop/test_backends.py::test_download_resumes_after_node_is_killed\[apache",
    r"interop/test_backends.py::test_upload_to_tls_or_ssh_store_completes.*\[xrootd",
    r"interop/test_gfal.py::test_copy_is_verified_by_adler32\[globus",
    r"interop/test_gfal.py::test_copy_with_parallel_streams_creates_parents\[.*globus",
    r"interop/test_guc_credentials.py::test_copy_works_with_proxy_chain\[(deep|limited)-(server-to-)?globus",
    r"interop/test_guc_credentials.py::test_data_credential_allows_copy.*-dcpriv.*globus",
    r"interop/test_guc_files.py::test_copy_is_verified_by_md5\[.*globus",
    r"interop/test_guc_files.py::test_file_is_copied_with_option\[server-to-second_server",
    r"interop/test_guc_stripes.py::test_file_is_copied_over_two_stripes\[(-sbs|-p 3|-verify).*globus",
    r"interop/test_guc_stripes.py::test_file_smaller_than_one_block.*\[1-.*globus",
    r"interop/test_guc_trees.py::test_one_session_copies_several_files\[.*globus.*-dcpriv",
    r"interop/test_guc_trees.py::test_tree_is_copied\[.*globus.*--(nodcau|pp|fast -cc 3)\]",
    r"interop/test_https_peers.py::test_gfal_third_party_copy_works_with_only_a_proxy\[xrootd",
    r"privsep/test_helpers.py::TestPosixThroughHelper::test_special_name",
    r"tape/test_hsm_conformance.py::.*::test_special_name",
)
is_slow_test = re.compile(f"tests/(?:{'|'.join(_PATTERNS)})").match
"""Takes a test's node id."""
