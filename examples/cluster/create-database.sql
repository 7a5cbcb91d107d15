-- Run once on 192.0.2.20:  sudo -u postgres psql -v password=CHANGE-ME < create-database.sql
-- The first endpoint creates the tables. Each endpoint keeps two connections open.
CREATE ROLE gftpd LOGIN PASSWORD :'password';
CREATE DATABASE gftpd OWNER gftpd;
