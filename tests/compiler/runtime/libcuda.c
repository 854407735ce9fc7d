// A stand-in for NVIDIA's driver, behind the real cuda-bindings. It checks contexts, handles,
// bounds and launch limits. It knows one kernel, out[i] = a[i] + b[i], and runs any launch as that.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_IMAGE = 200, INVALID_CONTEXT = 201 };
enum { INVALID_HANDLE = 400, NOT_FOUND = 500, ILLEGAL_ADDRESS = 700 };
typedef enum { NONE, MEMORY, PINNED, STREAM, MODULE, GRAPH, EXECUTABLE, EVENT } Kind;

typedef struct {
  int shared_limit;
} Function;
typedef struct {
  Function* function;
  unsigned grid[3], block[3], shared;
  void** parameters;
} Node;
typedef struct {
  int64_t threads, arguments[4];
  int place;
} Work;
typedef struct {
  int count;
  Work work[1024];
} Graph;

static struct {
  Kind kind;
  char* start;
  size_t size;
} objects[4096];
static __thread int depth;
static int context, counts[3];

int live_objects(void) {
  int live = 0;
  for (int i = 0; i < 4096; i++)
    live += objects[i].kind != NONE;
  return live;
}
int launches(void) { return counts[0]; }
int replays(void) { return counts[1]; }
int carveouts(void) { return counts[2]; }
int context_depth(void) { return depth; }

static int make(Kind kind, size_t size, void* result) {
  if (!depth) return INVALID_CONTEXT;
  if (!size) return INVALID_VALUE;
  if (size > 1 << 28) return OUT_OF_MEMORY;
  int i = 0;
  while (objects[i].kind)
    i++;
  objects[i].kind = kind;
  objects[i].size = size;
  objects[i].start = memset(aligned_alloc(256, (size + 255) & ~255), 0, size);
  *(void**)result = objects[i].start;
  return 0;
}

static int find(Kind kind, const void* start, size_t size) {
  for (int i = 0; i < 4096; i++)
    if (objects[i].kind == kind && (char*)start >= objects[i].start &&
        (char*)start + size <= objects[i].start + objects[i].size)
      return i;
  return -1;
}

#define NEED(kind, start, size)                                                                    \
  if (!depth) return INVALID_CONTEXT;                                                              \
  if (find(kind, start, size) < 0) return INVALID_HANDLE

static int destroy(Kind kind, void* start) {
  NEED(kind, start, 1);
  objects[find(kind, start, 1)].kind = NONE;
  free(start);
  return 0;
}

static int prepare(const Node* node, Work* work) {
  NEED(MODULE, node->function, 1);
  if (!node->grid[0] || node->grid[1] * node->grid[2] * node->block[1] * node->block[2] != 1 ||
      node->block[0] > 1024 || node->shared > (node->function->shared_limit ?: 48 << 10))
    return INVALID_VALUE;
  work->threads = (int64_t)node->grid[0] * node->block[0];
  for (int i = 0; i < 4; i++)
    work->arguments[i] = *(int64_t*)node->parameters[i];
  return 0;
}

static int execute(const Work* work) {
  float* const* buffers = (float* const*)work->arguments;
  int64_t count = work->arguments[3];
  for (int i = 0; i < 3; i++)
    if (find(MEMORY, buffers[i], count * 4) < 0) return ILLEGAL_ADDRESS;
  for (int64_t i = 0; i < count && i < work->threads; i++)
    buffers[0][i] = buffers[1][i] + buffers[2][i];
  return 0;
}

int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int* version) { return *version = 13000, 0; }
int cuGetErrorString(int status, const char** text) { return *text = "refused", 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal; }
int cuDeviceGetName(char* name, int length, int device) { return strcpy(name, "Stand-in"), 0; }
int cuDeviceGetAttribute(int* value, int which, int device) {
  return *value = which == 75 ? 9 : which == 16 ? 114 : 0, 0;
}
int cuDevicePrimaryCtxRetain(void** result, int device) { return *result = &context, 0; }
int cuCtxPushCurrent(void* which) { return which == &context ? depth++, 0 : INVALID_CONTEXT; }
int cuCtxPopCurrent(void** result) { return *result = &context, depth--, 0; }
int cuCtxSynchronize(void) { return depth ? 0 : INVALID_CONTEXT; }
int cuStreamCreate(void** stream, unsigned flags) { return make(STREAM, 1, stream); }
int cuStreamDestroy(void* stream) { return destroy(STREAM, stream); }
int cuStreamSynchronize(void* stream) {
  NEED(STREAM, stream, 1);
  return 0;
}
int cuMemAlloc(void** address, size_t size) { return make(MEMORY, size, address); }
int cuMemFree(void* address) { return destroy(MEMORY, address); }
int cuMemHostAlloc(void** address, size_t size, unsigned flags) {
  return make(PINNED, size, address);
}
int cuMemFreeHost(void* address) { return destroy(PINNED, address); }
int cuMemcpyHtoDAsync(void* to, const void* from, size_t size, void* stream) {
  NEED(STREAM, stream, 1);
  NEED(MEMORY, to, size);
  return memcpy(to, from, size), 0;
}
int cuMemcpyDtoHAsync(void* to, const void* from, size_t size, void* stream) {
  NEED(STREAM, stream, 1);
  NEED(MEMORY, from, size);
  return memcpy(to, from, size), 0;
}
int cuMemcpyDtoDAsync(void* to, const void* from, size_t size, void* stream) {
  NEED(MEMORY, to, size);
  return cuMemcpyDtoHAsync(to, from, size, stream);
}
int cuModuleLoadData(void** module, const void* image) {
  return memcmp(image, "\177ELF", 4) ? INVALID_IMAGE : make(MODULE, sizeof(Function), module);
}
int cuModuleUnload(void* module) { return destroy(MODULE, module); }
int cuModuleGetFunction(void** function, void* module, const char* name) {
  NEED(MODULE, module, 1);
  return *function = module, name[0] == 'k' ? 0 : NOT_FOUND;
}
int cuFuncSetAttribute(Function* function, int which, int value) {
  return which == 8 && value <= 227 << 10 ? function->shared_limit = value, 0 : INVALID_VALUE;
}
int cuLaunchKernel(Function* function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                   unsigned by, unsigned bz, unsigned shared, void* stream, void** parameters,
                   void** extra) {
  NEED(STREAM, stream, 1);
  Work work;
  counts[0]++;
  if (extra) return INVALID_VALUE;
  return prepare(&(Node){function, {gx, gy, gz}, {bx, by, bz}, shared, parameters}, &work)
             ?: execute(&work);
}
int cuGraphCreate(void** graph, unsigned flags) { return make(GRAPH, sizeof(Graph), graph); }
int cuGraphDestroy(void* graph) { return destroy(GRAPH, graph); }
int cuGraphAddKernelNode(Work** added, Graph* graph, Work** after, size_t count, const Node* node) {
  NEED(GRAPH, graph, 1);
  *added = &graph->work[graph->count];
  if (count) return INVALID_VALUE;
  (*added)->place = graph->count++;
  return prepare(node, *added);
}
// The only graph that the runtime makes is a chain in the order of its nodes.
int cuGraphAddDependencies(Graph* graph, Work** from, Work** to, const void* edges, size_t count) {
  NEED(GRAPH, graph, 1);
  for (size_t i = 0; i < count; i++)
    if (from[i] != &graph->work[i] || to[i] != from[i] + 1) return INVALID_VALUE;
  return count + 1 == (size_t)graph->count ? 0 : INVALID_VALUE;
}
int cuGraphKernelNodeSetAttribute(Work* node, int which, const unsigned* value) {
  NEED(GRAPH, node, 1);
  return which == 14 && *value == 100 ? counts[2]++, 0 : INVALID_VALUE;
}
int cuGraphInstantiateWithFlags(Graph** result, Graph* graph, uint64_t flags) {
  NEED(GRAPH, graph, 1);
  return make(EXECUTABLE, sizeof(Graph), result) ?: (**result = *graph, 0);
}
int cuGraphExecKernelNodeSetParams(Graph* graph, Work* added, const Node* node) {
  NEED(EXECUTABLE, graph, 1);
  return prepare(node, &graph->work[added->place]);
}
int cuGraphExecDestroy(void* graph) { return destroy(EXECUTABLE, graph); }
int cuGraphLaunch(Graph* graph, void* stream) {
  NEED(STREAM, stream, 1);
  NEED(EXECUTABLE, graph, 1);
  counts[1]++;
  for (int i = 0; i < graph->count; i++)
    if (execute(&graph->work[i])) return ILLEGAL_ADDRESS;
  return 0;
}
int cuEventCreate(void** event, unsigned flags) { return make(EVENT, sizeof(int), event); }
int cuEventDestroy(void* event) { return destroy(EVENT, event); }
int cuEventRecord(int* event, void* stream) {
  NEED(STREAM, stream, 1);
  return *event = counts[0], 0;
}
// A launch takes a millisecond.
int cuEventElapsedTime(float* ms, int* start, int* end) { return *ms = *end - *start, 0; }

int cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t flags,
                        int* found) {
  Dl_info self;
  dladdr(cuInit, &self);
  *function = dlsym(dlopen(self.dli_fname, RTLD_NOW), name);
  if (found) *found = !*function;
  return 0;
}
