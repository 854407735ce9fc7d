-- Three nights with known failures, as release 0.1.0 wrote them with `farm import` and
-- `farm known add`. This file is never edited.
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
CREATE TABLE known_failures (
	signature TEXT NOT NULL,
	since DATETIME NOT NULL,
	url TEXT,
	note TEXT,
	expires DATETIME,
	PRIMARY KEY (signature)
);
INSERT INTO "known_failures" VALUES('05e716fcd7','2026-12-03 02:00:00.000000','https://example.org/refused',NULL,NULL);
INSERT INTO "known_failures" VALUES('2422340122','2026-12-03 02:00:00.000000','https://example.org/wrong',NULL,NULL);
CREATE TABLE pending_jobs (
	run_id INTEGER NOT NULL,
	number INTEGER NOT NULL,
	job JSON NOT NULL,
	PRIMARY KEY (run_id, number),
	FOREIGN KEY(run_id) REFERENCES runs (id) ON DELETE CASCADE
);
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
INSERT INTO "results" VALUES(1,1,'steady','cpu','fp32','compiler','test cpu','pass',NULL,NULL,NULL,1.5,10.0,1.0e-06,2,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'{"x":[1,8]}',NULL,'ab',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "results" VALUES(2,1,'refused','cpu','fp32','compiler','test cpu','pass',NULL,NULL,NULL,1.5,10.0,1.0e-06,2,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'{"x":[1,8]}',NULL,'ab',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "results" VALUES(3,1,'wrong','cpu','fp32','compiler','test cpu','pass',NULL,NULL,NULL,1.5,10.0,1.0e-06,2,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'{"x":[1,8]}',NULL,'ab',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "results" VALUES(4,1,'crashes','cpu','fp32','compiler','test cpu','pass',NULL,NULL,NULL,1.5,10.0,1.0e-06,2,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'{"x":[1,8]}',NULL,'ab',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "results" VALUES(5,2,'steady','cpu','fp32','compiler','test cpu','pass',NULL,NULL,NULL,1.5,10.0,1.0e-06,2,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'{"x":[1,8]}',NULL,'ab',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "results" VALUES(6,2,'refused','cpu','fp32','compiler','test cpu','error','parse','unsupported_operator','05e716fcd7',1.5,NULL,NULL,2,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'{"x":[1,8]}',NULL,'ab',NULL,NULL,NULL,NULL,NULL,NULL,NULL,'MatMulBnb4',NULL,NULL,'MatMulBnb4 node ''/layer.0/q'': the operator is not supported (domain ''com.microsoft'', opset 1)','[{"category":"unsupported_operator","message":"MatMulBnb4 node ''/layer.0/q'': the operator is not supported (domain ''com.microsoft'', opset 1)","operator":"MatMulBnb4","node":"/layer.0/q"}]');
INSERT INTO "results" VALUES(7,2,'wrong','cpu','fp32','compiler','test cpu','inaccurate','verify','mismatch','2422340122',1.5,NULL,0.182,2,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'{"x":[1,8]}',NULL,'ab',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'output ''y'' differs from the reference: relative RMS error 0.182 (limit 0.001)',NULL);
INSERT INTO "results" VALUES(8,2,'crashes','cpu','fp32','compiler','test cpu','crash','run','crash','88d65369df',1.5,NULL,NULL,2,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'{"x":[1,8]}',NULL,'ab',NULL,NULL,NULL,NULL,NULL,NULL,'SIGSEGV',NULL,NULL,NULL,'killed by SIGSEGV',NULL);
INSERT INTO "results" VALUES(9,3,'steady','cpu','fp32','compiler','test cpu','pass',NULL,NULL,NULL,1.5,10.0,1.0e-06,2,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'{"x":[1,8]}',NULL,'ab',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "results" VALUES(10,3,'refused','cpu','fp32','compiler','test cpu','error','parse','unsupported_operator','05e716fcd7',1.5,NULL,NULL,2,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'{"x":[1,8]}',NULL,'ab',NULL,NULL,NULL,NULL,NULL,NULL,NULL,'MatMulBnb4',NULL,NULL,'MatMulBnb4 node ''/layer.0/q'': the operator is not supported (domain ''com.microsoft'', opset 1)','[{"category":"unsupported_operator","message":"MatMulBnb4 node ''/layer.0/q'': the operator is not supported (domain ''com.microsoft'', opset 1)","operator":"MatMulBnb4","node":"/layer.0/q"}]');
INSERT INTO "results" VALUES(11,3,'wrong','cpu','fp32','compiler','test cpu','inaccurate','verify','mismatch','2422340122',1.5,NULL,0.182,2,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'{"x":[1,8]}',NULL,'ab',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'output ''y'' differs from the reference: relative RMS error 0.182 (limit 0.001)',NULL);
INSERT INTO "results" VALUES(12,3,'crashes','cpu','fp32','compiler','test cpu','crash','run','crash','88d65369df',1.5,NULL,NULL,2,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'{"x":[1,8]}',NULL,'ab',NULL,NULL,NULL,NULL,NULL,NULL,'SIGSEGV',NULL,NULL,NULL,'killed by SIGSEGV',NULL);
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
INSERT INTO "runs" VALUES(1,'night-0','2026-12-01 02:00:00.000000','imported','c0ffee0',NULL,'{}','{}',4,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "runs" VALUES(2,'night-1','2026-12-02 02:00:00.000000','imported','c0ffee1',NULL,'{}','{}',4,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "runs" VALUES(3,'night-2','2026-12-03 02:00:00.000000','imported','c0ffee2',NULL,'{}','{}',4,NULL,NULL,NULL,NULL,NULL);
CREATE INDEX results_model ON results (model, run_id);
CREATE INDEX results_failed ON results (signature, run_id) WHERE signature IS NOT NULL;
COMMIT;
