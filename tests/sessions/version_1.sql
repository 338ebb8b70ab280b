-- A store as schema version 1 wrote it, with SmolLM2's tokenizer. Later releases must open it, so it never changes.
PRAGMA page_size = 1024;
PRAGMA auto_vacuum = FULL;
PRAGMA application_id = 1398033234;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE contents (
        rid TEXT PRIMARY KEY REFERENCES turns ON DELETE CASCADE,
        padding BLOB NOT NULL,
        added BLOB NOT NULL,  -- token ids, as little-endian uint32
        content BLOB NOT NULL  -- JSON
    );
INSERT INTO "contents" VALUES('turn_2ff871034bc3858cfa10fd3864d96635',zeroblob(1024),X'01000000DA250000C6000000BD1700004D1500001E00000002000000C600000001000000FD0F0000C60000004D170000B60500003A010000338500001E00000002000000C600000001000000080200003B250000C60000003900000080140000338500001C000000',CAST('{"model":"HuggingFaceTB/SmolLM2-135M-Instruct","tokenizer":"96da36db0a69a5b3892ebd41f7af901d","prompt_tokens":22,"sampling":{"seed":1,"max_tokens":4,"temperature":0.0},"chat":{"tools":null,"tool_choice":"auto","named_tool":null,"parallel_tool_calls":true,"thinking":null,"reasoning_effort":null,"continues":false,"template_variables":null},"messages":[{"role":"system","content":"Be brief."},{"role":"user","content":"My name is Ada."}],"rendered":[188,"4268563cb5b3c142d68315034f50efcd963724147e46f05d325462c66dcad818"],"reply":{"role":"assistant","content":"I''m Ada,"},"finish_reason":"length"}' AS BLOB));
INSERT INTO "contents" VALUES('turn_65eba2af4adf388f4cf5b598c4087040',zeroblob(1024),X'02000000C600000001000000FD0F0000C6000000BC160000FD000000EF1500001E00000002000000C600000001000000080200003B250000C6000000F80100004E270000D64B0000',CAST('{"model":"HuggingFaceTB/SmolLM2-135M-Instruct","tokenizer":"96da36db0a69a5b3892ebd41f7af901d","prompt_tokens":41,"sampling":{"seed":2,"max_tokens":3,"temperature":0.0},"constraint":{"kind":"regex","value":"[A-Za-z ]{40}","param":"regex"},"chat":{"tools":null,"tool_choice":"auto","named_tool":null,"parallel_tool_calls":true,"thinking":null,"reasoning_effort":null,"continues":false,"template_variables":null},"messages":[{"role":"user","content":"Name a bird."}],"rendered":[337,"536b72fdfbb200e1aeb47b5237a4bbbe355d3db0b6fc5ca90846270f75ab9211"],"reply":{"role":"assistant","content":"The Blue Jay"},"finish_reason":"length"}' AS BLOB));
CREATE TABLE sessions (
        id TEXT PRIMARY KEY,
        base TEXT REFERENCES turns,  -- a fork sees this turn and its ancestors, besides its own turns
        newest TEXT REFERENCES turns,
        created REAL NOT NULL,
        updated REAL NOT NULL
    );
INSERT INTO "sessions" VALUES('sess_1e07727ede4848535b110a51c866fbe8',NULL,'turn_65eba2af4adf388f4cf5b598c4087040',1.79819059552116751674e+09,1.7981905965148053169e+09);
CREATE TABLE turns (
        rid TEXT PRIMARY KEY,
        parent TEXT REFERENCES turns,
        session TEXT REFERENCES sessions ON DELETE SET NULL,  -- null once only forks need it
        created REAL NOT NULL,
        shared INTEGER NOT NULL
    );
INSERT INTO "turns" VALUES('turn_2ff871034bc3858cfa10fd3864d96635',NULL,'sess_1e07727ede4848535b110a51c866fbe8',1.79819059591041851046e+09,0);
INSERT INTO "turns" VALUES('turn_65eba2af4adf388f4cf5b598c4087040','turn_2ff871034bc3858cfa10fd3864d96635','sess_1e07727ede4848535b110a51c866fbe8',1.79819059651380181311e+09,26);
CREATE INDEX sessions_by_base ON sessions (base);
CREATE INDEX sessions_by_newest ON sessions (newest);
CREATE INDEX sessions_by_age ON sessions (updated, id);
CREATE INDEX turns_by_parent ON turns (parent);
CREATE INDEX turns_by_session ON turns (session);
COMMIT;
