-- A database as release 0.1.0 wrote it. Each release adds its own, and none is ever edited.
BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0001');
CREATE TABLE details (
	result_id INTEGER NOT NULL,
	latency_samples_ms JSON,
	stage_seconds JSON,
	host_operators JSON,
	checked_shapes JSON,
	outputs JSON,
	kernels JSON,
	log TEXT,
	PRIMARY KEY (result_id),
	FOREIGN KEY(result_id) REFERENCES results (id) ON DELETE CASCADE
);
INSERT INTO "details" VALUES(1,'[1.5,2.5]',NULL,NULL,NULL,NULL,NULL,NULL);
CREATE TABLE known_failures (
	signature TEXT NOT NULL,
	since DATETIME NOT NULL,
	url TEXT,
	note TEXT,
	expires DATETIME,
	PRIMARY KEY (signature)
);
INSERT INTO "known_failures" VALUES('0123456789','2026-12-01 02:00:00.000000','https://example.org/7',NULL,NULL);
CREATE TABLE pending_jobs (
	run_id INTEGER NOT NULL,
	number INTEGER NOT NULL,
	job JSON NOT NULL,
	PRIMARY KEY (run_id, number),
	FOREIGN KEY(run_id) REFERENCES runs (id) ON DELETE CASCADE
);
INSERT INTO "pending_jobs" VALUES(1,2,'{"model":"{\"name\":\"left\",\"source\":\"/models/left.onnx\",\"origin\":\"local\",\"path\":\"/models/left.onnx\",\"size\":0,\"sha256\":null,\"opset\":null,\"tags\":[],\"shapes\":[],\"repository\":null,\"files\":[]}","target":"cpu","precision":"fp32","engine":"compiler","hints":{"shapes":[{"x":[1,8]}],"values":{},"ranges":{}},"tolerance":null,"timeout_s":900.0,"memory_bytes":null,"timed":true,"skip_passes":[],"verify_passes":false}');
CREATE TABLE results (
	id INTEGER NOT NULL,
	run_id INTEGER NOT NULL,
	model TEXT NOT NULL,
	target TEXT NOT NULL,
	precision TEXT NOT NULL,
	engine TEXT NOT NULL,
	hardware TEXT NOT NULL,
	status TEXT NOT NULL,
	stage TEXT,
	category TEXT,
	signature TEXT,
	compile_s DOUBLE,
	latency_ms DOUBLE,
	rel_error DOUBLE,
	cores INTEGER,
	peak_memory_bytes BIGINT,
	peak_device_bytes BIGINT,
	program_size BIGINT,
	recompiles INTEGER,
	spills INTEGER,
	reference TEXT,
	weak_reference BOOLEAN,
	rule TEXT,
	tolerance DOUBLE,
	shapes JSON,
	model_sha256 TEXT,
	code_hash TEXT,
	source TEXT,
	host TEXT,
	toolchain TEXT,
	driver TEXT,
	attempts INTEGER,
	duration_s DOUBLE,
	signal TEXT,
	operator TEXT,
	node TEXT,
	pass_name TEXT,
	message TEXT,
	blockers JSON,
	PRIMARY KEY (id),
	CONSTRAINT results_series UNIQUE (run_id, model, target, precision, engine, hardware),
	FOREIGN KEY(run_id) REFERENCES runs (id) ON DELETE CASCADE
);
INSERT INTO "results" VALUES(1,1,'good','cpu','fp32','compiler','h','pass',NULL,NULL,NULL,NULL,2.0,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'/models/good.onnx',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "results" VALUES(2,1,'bad','cpu','fp32','compiler','h','error','parse','unsupported_operator','9dfc1daa62',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'/models/bad.onnx',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'Foo','[{"category":"unsupported_operator","message":"Foo","operator":"Foo","node":null}]');
CREATE TABLE runs (
	id INTEGER NOT NULL,
	name TEXT NOT NULL,
	started DATETIME NOT NULL,
	state TEXT NOT NULL,
	"commit" TEXT,
	dirty BOOLEAN,
	versions JSON NOT NULL,
	options JSON NOT NULL,
	jobs INTEGER NOT NULL,
	rerun_of TEXT,
	finished DATETIME,
	heartbeat DATETIME,
	host TEXT,
	pid INTEGER,
	PRIMARY KEY (id),
	CONSTRAINT runs_name UNIQUE (name)
);
INSERT INTO "runs" VALUES(1,'kept','2026-12-01 02:00:00.000000','interrupted','c0ffee',NULL,'{}','{"target":"cpu"}',3,NULL,NULL,NULL,NULL,NULL);
CREATE INDEX results_model ON results (model, run_id);
CREATE INDEX results_failed ON results (signature, run_id) WHERE signature IS NOT NULL;
COMMIT;
