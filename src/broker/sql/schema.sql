CREATE TABLE mqrun_schema (version INTEGER NOT NULL);
INSERT INTO mqrun_schema VALUES (1);

CREATE TABLE mqrun_messages (
    seq          INTEGER PRIMARY KEY AUTOINCREMENT,
    id           TEXT NOT NULL DEFAULT (hex(randomblob(16))),
    topic        TEXT NOT NULL,
    tag          TEXT,
    message_keys TEXT,    -- separated by spaces
    properties   TEXT,    -- a JSON object of strings
    -- Times are milliseconds since 1970.
    sent_at      INTEGER NOT NULL DEFAULT (CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)),
    due_at       INTEGER NOT NULL DEFAULT (CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)),
    failures     INTEGER NOT NULL DEFAULT 0,
    last_error   TEXT,
    dead         INTEGER NOT NULL DEFAULT 0,
    member       TEXT,    -- who has leased it
    leased_until INTEGER NOT NULL DEFAULT 0,
    body         BLOB NOT NULL
);
CREATE INDEX mqrun_messages_due ON mqrun_messages (topic, dead, due_at, seq);
CREATE INDEX mqrun_messages_order ON mqrun_messages (topic, dead, seq);
CREATE INDEX mqrun_messages_member ON mqrun_messages (member) WHERE member IS NOT NULL;
