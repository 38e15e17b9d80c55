BEGIN TRANSACTION;
CREATE TABLE mqrun_claims (
    digest BLOB NOT NULL PRIMARY KEY,
    holder TEXT NOT NULL,
    ends_at BIGINT NOT NULL
) WITHOUT ROWID;
INSERT INTO "mqrun_claims" VALUES(X'53CE8AB908012D77A4FFEF4FE03A61D629A73A60244AB65D3AD22BBB49BE6689','pause',9223372036854775807);
INSERT INTO "mqrun_claims" VALUES(X'6821F2961467D0276FF4EFE5EA9F6B2B8A3E7CF92E784B7A92A19DD24AC0BA82','localhost@856#mqrun-8c67e8f24103aaf7-group 0.1.0 0 0 ',1798681275083);
INSERT INTO "mqrun_claims" VALUES(X'B974E03B0782B954CA3C393400890F87DD15D7AA1282054BCB150F140210DD85','order',9223372036854775807);
CREATE TABLE mqrun_done (
    digest BLOB NOT NULL PRIMARY KEY,
    ends_at BIGINT NOT NULL
) WITHOUT ROWID;
CREATE TABLE mqrun_messages (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL DEFAULT (hex(randomblob(16))),
    topic TEXT NOT NULL,
    tag TEXT,
    message_keys TEXT,
    properties TEXT,
    sent_at BIGINT NOT NULL DEFAULT (CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)),
    due_at BIGINT NOT NULL DEFAULT (CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)),
    last_error TEXT,
    failures BIGINT NOT NULL DEFAULT 0,
    dead INTEGER NOT NULL DEFAULT 0,
    leased_by TEXT,
    leased_until BIGINT NOT NULL DEFAULT 0,
    body BLOB NOT NULL
);
INSERT INTO "mqrun_messages" VALUES(2,'35B3DE46F6704771ABFE00000000F590','released',NULL,NULL,NULL,1798681260145,1798681260150,NULL,0,0,NULL,-1798681260150,X'77616974696E67');
CREATE TABLE mqrun_outbox (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL DEFAULT (hex(randomblob(16))),
    topic TEXT NOT NULL,
    tag TEXT,
    message_keys TEXT,
    properties TEXT,
    sent_at BIGINT NOT NULL DEFAULT (CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)),
    due_at BIGINT NOT NULL DEFAULT (CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)),
    last_error TEXT,
    broker TEXT NOT NULL,
    exchange TEXT,
    routing_key TEXT,
    set_aside INTEGER NOT NULL DEFAULT 0,
    body BLOB NOT NULL
);
CREATE TABLE mqrun_schema (
    version BIGINT NOT NULL PRIMARY KEY
);
INSERT INTO "mqrun_schema" VALUES(1);
CREATE INDEX mqrun_messages_due ON mqrun_messages (topic, dead, due_at, seq);
CREATE INDEX mqrun_messages_order ON mqrun_messages (topic, dead, seq);
CREATE INDEX mqrun_messages_leased ON mqrun_messages (topic, leased_by);
CREATE INDEX mqrun_outbox_order ON mqrun_outbox (broker, set_aside, seq);
CREATE INDEX mqrun_done_end ON mqrun_done (ends_at);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('mqrun_messages',2);
COMMIT;
