-- A database of schema revision 0002, with a value in every column. This file is never edited.
BEGIN TRANSACTION;
CREATE TABLE acceptances (
	model TEXT NOT NULL, 
	target TEXT NOT NULL, 
	precision TEXT NOT NULL, 
	hardware TEXT NOT NULL, 
	engine TEXT NOT NULL, 
	kind TEXT NOT NULL, 
	batch INTEGER NOT NULL, 
	level DOUBLE, 
	signature TEXT, 
	since DATETIME NOT NULL, 
	reason TEXT NOT NULL, 
	PRIMARY KEY (model, target, precision, hardware, engine, kind, batch)
);
INSERT INTO "acceptances" VALUES('net','hip','fp16','MI300X (gfx942, 304 CUs)','compiler','latency',16,6.0,NULL,'2026-12-02 02:00:00.000000','exact softmax');
INSERT INTO "acceptances" VALUES('expected','hip','fp16','MI300X (gfx942, 304 CUs)','compiler','status',16,NULL,'c5fd0edcbf','2026-12-02 02:00:00.000000','a custom operator');
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0002');
CREATE TABLE details (
	result_id INTEGER NOT NULL, 
	latency_samples_ms JSON, 
	stage_seconds JSON, 
	host_operators JSON, 
	checked_shapes JSON, 
	outputs JSON, 
	kernels JSON, 
	log TEXT, kernel_times JSON, 
	PRIMARY KEY (result_id), 
	FOREIGN KEY(result_id) REFERENCES results (id) ON DELETE CASCADE
);
INSERT INTO "details" VALUES(1,'[1.9,2.0,2.1]','{"parse":0.5,"optimize":1.0,"codegen":1.0}','["StringNormalizer"]','[{"x":[16,8]},{"x":[3,8]}]','[{"name":"y","passed":true,"rel_error":0.0005}]','[{"name":"gemm_0","kind":"gemm","registers":96,"spills":0,"shared_bytes":32768}]',NULL,'[{"name":"gemm_0","kind":"gemm","ms":1.5,"launches":1,"nodes":["fc1"]}]');
INSERT INTO "details" VALUES(2,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "details" VALUES(3,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "details" VALUES(4,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "details" VALUES(5,'[5.699999999999999,6.0,6.300000000000001]','{"parse":0.5,"optimize":1.0,"codegen":1.0}','["StringNormalizer"]','[{"x":[16,8]},{"x":[3,8]}]','[{"name":"y","passed":true,"rel_error":0.0005}]','[{"name":"gemm_0","kind":"gemm","registers":96,"spills":0,"shared_bytes":32768}]',NULL,'[{"name":"gemm_0","kind":"gemm","ms":4.5,"launches":1,"nodes":["fc1"]}]');
INSERT INTO "details" VALUES(6,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "details" VALUES(7,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "details" VALUES(8,NULL,NULL,NULL,NULL,NULL,NULL,'the last line',NULL);
CREATE TABLE known_failures (
	signature TEXT NOT NULL, 
	since DATETIME NOT NULL, 
	url TEXT, 
	note TEXT, 
	expires DATETIME, 
	PRIMARY KEY (signature)
);
INSERT INTO "known_failures" VALUES('b75290437a','2026-12-02 02:00:00.000000','https://example.org/7','tracked','2126-01-01 00:00:00.000000');
CREATE TABLE pending_jobs (
	run_id INTEGER NOT NULL, 
	number INTEGER NOT NULL, 
	job JSON NOT NULL, 
	PRIMARY KEY (run_id, number), 
	FOREIGN KEY(run_id) REFERENCES runs (id) ON DELETE CASCADE
);
INSERT INTO "pending_jobs" VALUES(3,0,'{"model":"{\"name\":\"net\",\"source\":\"/models/net.onnx\",\"origin\":\"local\",\"path\":\"/models/net.onnx\",\"size\":0,\"sha256\":null,\"opset\":null,\"tags\":[],\"shapes\":[],\"repository\":null,\"files\":[]}","target":"hip","precision":"fp16","engine":"compiler","engine_options":{"opt_level":3},"tree":null,"batch":16,"first_batch":true,"dataset":"/data/labelled.npz","locate_s":120,"hints":{"shapes":[{"x":[16,8]}],"values":{},"ranges":{}},"tolerance":null,"timeout_s":900.0,"memory_bytes":null,"timed":true,"tune":true,"skip_passes":[],"verify_passes":false,"detailed":false}');
CREATE TABLE "results" (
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
	series_batch INTEGER DEFAULT '1' NOT NULL, 
	fixed_batch BOOLEAN, 
	tuned BOOLEAN, 
	tags JSON, 
	dataset_sha256 TEXT, 
	exporter TEXT, 
	rules_version INTEGER, 
	batch INTEGER, 
	latency_min_ms DOUBLE, 
	throughput DOUBLE, 
	top1 DOUBLE, 
	top5 DOUBLE, 
	agreement DOUBLE, 
	PRIMARY KEY (id), 
	CONSTRAINT results_series UNIQUE (run_id, model, target, precision, engine, hardware, series_batch), 
	FOREIGN KEY(run_id) REFERENCES runs (id) ON DELETE CASCADE
);
INSERT INTO "results" VALUES(1,1,'net','hip','fp16','compiler','MI300X (gfx942, 304 CUs)','pass',NULL,NULL,NULL,2.5,2.0,0.0005,8,3221225472,5368709120,9000,0,0,'onnxruntime',0,'relative',0.02,'{"x":[16,8]}','abababababababababababababababababababababababababababababababab','h1','/models/net.onnx','node1','hipRTC 6.3','6.3',1,9.5,NULL,NULL,NULL,NULL,NULL,NULL,16,0,1,'["vision"]','cdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcd','pytorch',2,16,1.9,8000.0,0.75,0.93,0.99);
INSERT INTO "results" VALUES(2,1,'known','hip','fp16','compiler','MI300X (gfx942, 304 CUs)','pass',NULL,NULL,NULL,NULL,NULL,NULL,8,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'abababababababababababababababababababababababababababababababab',NULL,NULL,'node1','hipRTC 6.3','6.3',1,9.5,NULL,NULL,NULL,NULL,NULL,NULL,16,NULL,1,'["vision"]',NULL,'pytorch',2,16,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "results" VALUES(3,1,'expected','hip','fp16','compiler','MI300X (gfx942, 304 CUs)','pass',NULL,NULL,NULL,NULL,NULL,NULL,8,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'abababababababababababababababababababababababababababababababab',NULL,NULL,'node1','hipRTC 6.3','6.3',1,9.5,NULL,NULL,NULL,NULL,NULL,NULL,16,NULL,1,'["vision"]',NULL,'pytorch',2,16,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "results" VALUES(4,1,'crashes','hip','fp16','compiler','MI300X (gfx942, 304 CUs)','pass',NULL,NULL,NULL,NULL,NULL,NULL,8,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'abababababababababababababababababababababababababababababababab',NULL,NULL,'node1','hipRTC 6.3','6.3',1,9.5,NULL,NULL,NULL,NULL,NULL,NULL,16,NULL,1,'["vision"]',NULL,'pytorch',2,16,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "results" VALUES(5,2,'net','hip','fp16','compiler','MI300X (gfx942, 304 CUs)','pass',NULL,NULL,NULL,2.5,6.0,0.0005,8,3221225472,5368709120,9000,0,0,'onnxruntime',0,'relative',0.02,'{"x":[16,8]}','abababababababababababababababababababababababababababababababab','h3','/models/net.onnx','node1','hipRTC 6.3','6.4',1,9.5,NULL,NULL,NULL,NULL,NULL,NULL,16,0,1,'["vision"]','cdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcd','pytorch',2,16,5.69999999999999928945e+00,2.66666666666666651516e+03,0.75,0.93,0.99);
INSERT INTO "results" VALUES(6,2,'known','hip','fp16','compiler','MI300X (gfx942, 304 CUs)','error','parse','unsupported_operator','b75290437a',NULL,NULL,NULL,8,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'abababababababababababababababababababababababababababababababab',NULL,NULL,'node1','hipRTC 6.3','6.3',1,9.5,NULL,'Foo','n',NULL,'Foo node ''n'': the operator is not supported','[{"category":"unsupported_operator","message":"Foo node ''n'': the operator is not supported","operator":"Foo","node":"n"}]',16,NULL,1,'["vision"]',NULL,'pytorch',2,16,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "results" VALUES(7,2,'expected','hip','fp16','compiler','MI300X (gfx942, 304 CUs)','error','parse','unsupported_operator','c5fd0edcbf',NULL,NULL,NULL,8,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'abababababababababababababababababababababababababababababababab',NULL,NULL,'node1','hipRTC 6.3','6.3',1,9.5,NULL,'Bar','n',NULL,'Bar node ''n'': the operator is not supported','[{"category":"unsupported_operator","message":"Bar node ''n'': the operator is not supported","operator":"Bar","node":"n"}]',16,NULL,1,'["vision"]',NULL,'pytorch',2,16,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "results" VALUES(8,2,'crashes','hip','fp16','compiler','MI300X (gfx942, 304 CUs)','crash','optimize','crash','25b27fa549',NULL,NULL,NULL,8,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'abababababababababababababababababababababababababababababababab',NULL,NULL,'node1','hipRTC 6.3','6.3',1,9.5,'SIGSEGV',NULL,NULL,'fold_constants','killed by SIGSEGV',NULL,16,NULL,1,'["vision"]',NULL,'pytorch',2,16,NULL,NULL,NULL,NULL,NULL);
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
	pid INTEGER, branch TEXT, 
	PRIMARY KEY (id), 
	CONSTRAINT runs_name UNIQUE (name)
);
INSERT INTO "runs" VALUES(1,'night-1','2026-12-01 02:00:00.000000','finished','c0ffee1',0,'{"numpy":"2.5"}','{"sources":["starter","/models","@/models/list.txt"],"target":"hip","precision":["fp16","bf16"],"batch":[1,16],"engine":["compiler","/engines/mine.py:Backend"],"engine_option":{"opt_level":3},"tune":true,"dataset":"/data/labelled.npz","locate_timeout":120.0,"tolerance":{"fp32":0.0001,"fp16":0.02,"bf16":0.1},"timeout":5400.0,"memory":8589934592,"budget":45.0,"threshold":2.5,"address":"head.example:6379","hardware":"MI300*","workers":4,"jobs_per_gpu":2,"cores":8,"node_timeout":90.0,"scale_timeout":600.0,"name":["res*","bert*"],"exclude":["vit_*"],"tag":["vision"],"min_opset":7,"max_opset":18,"min_size":1048576,"max_size":2147483648,"last_status":["failed","new"],"cache":"/cache","cache_limit":107374182400,"mirror":"/mirror","offline":true,"models":{"yolo*":{"shapes":[{"image":[1,3,416,416]},{"image":[2,3,320,320]}],"values":{"image_shape":[[416,416]]},"ranges":{"image":[0,255]},"tolerance":{"fp32":0.05,"fp16":0.05,"bf16":0.05},"timeout":30.0,"memory":17179869184,"dataset":"/data/boxes.npz"}},"engine_folder":"/engines","at_once":2}',4,NULL,'2026-12-01 03:00:00.000000','2026-12-01 02:00:00.000000','head',7,'main');
INSERT INTO "runs" VALUES(2,'night-2','2026-12-02 02:00:00.000000','finished','c0ffee2',0,'{"numpy":"2.5"}','{"sources":["starter","/models","@/models/list.txt"],"target":"hip","precision":["fp16","bf16"],"batch":[1,16],"engine":["compiler","/engines/mine.py:Backend"],"engine_option":{"opt_level":3},"tune":true,"dataset":"/data/labelled.npz","locate_timeout":120.0,"tolerance":{"fp32":0.0001,"fp16":0.02,"bf16":0.1},"timeout":5400.0,"memory":8589934592,"budget":45.0,"threshold":2.5,"address":"head.example:6379","hardware":"MI300*","workers":4,"jobs_per_gpu":2,"cores":8,"node_timeout":90.0,"scale_timeout":600.0,"name":["res*","bert*"],"exclude":["vit_*"],"tag":["vision"],"min_opset":7,"max_opset":18,"min_size":1048576,"max_size":2147483648,"last_status":["failed","new"],"cache":"/cache","cache_limit":107374182400,"mirror":"/mirror","offline":true,"models":{"yolo*":{"shapes":[{"image":[1,3,416,416]},{"image":[2,3,320,320]}],"values":{"image_shape":[[416,416]]},"ranges":{"image":[0,255]},"tolerance":{"fp32":0.05,"fp16":0.05,"bf16":0.05},"timeout":30.0,"memory":17179869184,"dataset":"/data/boxes.npz"}},"engine_folder":"/engines","at_once":2}',4,NULL,'2026-12-02 03:00:00.000000','2026-12-02 02:00:00.000000','head',7,'main');
INSERT INTO "runs" VALUES(3,'rerun','2026-12-03 02:00:00.000000','interrupted','c0ffee3',0,'{"numpy":"2.5"}','{"sources":["starter","/models","@/models/list.txt"],"target":"hip","precision":["fp16","bf16"],"batch":[1,16],"engine":["compiler","/engines/mine.py:Backend"],"engine_option":{"opt_level":3},"tune":true,"dataset":"/data/labelled.npz","locate_timeout":120.0,"tolerance":{"fp32":0.0001,"fp16":0.02,"bf16":0.1},"timeout":5400.0,"memory":8589934592,"budget":45.0,"threshold":2.5,"address":"head.example:6379","hardware":"MI300*","workers":4,"jobs_per_gpu":2,"cores":8,"node_timeout":90.0,"scale_timeout":600.0,"name":["res*","bert*"],"exclude":["vit_*"],"tag":["vision"],"min_opset":7,"max_opset":18,"min_size":1048576,"max_size":2147483648,"last_status":["failed","new"],"cache":"/cache","cache_limit":107374182400,"mirror":"/mirror","offline":true,"models":{"yolo*":{"shapes":[{"image":[1,3,416,416]},{"image":[2,3,320,320]}],"values":{"image_shape":[[416,416]]},"ranges":{"image":[0,255]},"tolerance":{"fp32":0.05,"fp16":0.05,"bf16":0.05},"timeout":30.0,"memory":17179869184,"dataset":"/data/boxes.npz"}},"engine_folder":"/engines","at_once":2}',1,'night-2',NULL,'2026-12-03 02:00:00.000000','head',7,'main');
CREATE INDEX results_failed ON results (signature, run_id) WHERE signature IS NOT NULL;
CREATE INDEX results_model ON results (model, run_id);
CREATE TRIGGER delete_pending_jobs AFTER DELETE ON runs BEGIN DELETE FROM pending_jobs WHERE run_id = old.id; END;
CREATE TRIGGER delete_results AFTER DELETE ON runs BEGIN DELETE FROM results WHERE run_id = old.id; END;
CREATE TRIGGER delete_details AFTER DELETE ON results BEGIN DELETE FROM details WHERE result_id = old.id; END;
COMMIT;
