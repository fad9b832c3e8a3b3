// A CUDA driver and an NCCL that do nothing but count. It is built under both libraries' names.
#include <atomic>
#include <chrono>
#include <cstdlib>

namespace {

using Clock = std::chrono::steady_clock;
constexpr int kInProgress = 7;
enum Kind { kLaunch, kCollective, kCopy, kKinds };

std::atomic<long> counts[kKinds];
thread_local long context = 0;

struct Comm {
  Clock::time_point ready_at;
};

// As in NCCL's non-blocking mode, a collective is in progress until a poll finds it launched.
int collective(Comm* comm) {
  static const std::chrono::microseconds launch(std::atol(std::getenv("HOST_TIME_LAUNCH")));
  ++counts[kCollective];
  comm->ready_at = Clock::now() + launch;
  return kInProgress;
}

}  // namespace

extern "C" {

long null_count(int kind) { return counts[kind]; }
void null_launch() { ++counts[kLaunch]; }
void null_copy() { ++counts[kCopy]; }

void null_set_context(int current) { context = current; }
int cuCtxGetCurrent(long* current) { return *current = context, 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDevicePrimaryCtxGetState(int, unsigned*, int* active) { return *active = 0, 0; }
int cuGraphLaunch() { return ++counts[kLaunch], 0; }

int ncclGetVersion(int* version) { return *version = 22803, 0; }
int ncclCommInitRankConfig(Comm** comm) { return *comm = new Comm, 0; }
int ncclCommGetAsyncError(Comm* comm, int* state) {
  return *state = Clock::now() < comm->ready_at ? kInProgress : 0, 0;
}
int ncclAllReduce(void*, void*, long, int, int, Comm* comm) { return collective(comm); }
int ncclReduceScatter(void*, void*, long, int, int, Comm* comm) { return collective(comm); }
int ncclBroadcast(void*, void*, long, int, int, Comm* comm) { return collective(comm); }
int ncclAllGather(void*, void*, long, int, Comm* comm) { return collective(comm); }
const char* ncclGetErrorString(int) { return ""; }
const char* ncclGetLastError(Comm*) { return ""; }

#define SUCCEEDS(name) \
  int name() { return 0; }
SUCCEEDS(null_call)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuEventQuery)
SUCCEEDS(cuGraphAddKernelNode_v2)
SUCCEEDS(cuGraphCreate)
SUCCEEDS(cuGraphDestroy)
SUCCEEDS(cuGraphExecDestroy)
SUCCEEDS(cuGraphInstantiateWithFlags)
SUCCEEDS(cuGraphUpload)
SUCCEEDS(cuInit)
SUCCEEDS(cuStreamQuery)
SUCCEEDS(ncclBcast)
SUCCEEDS(ncclCommAbort)
SUCCEEDS(ncclCommCount)
SUCCEEDS(ncclCommCuDevice)
SUCCEEDS(ncclCommDestroy)
SUCCEEDS(ncclCommFinalize)
SUCCEEDS(ncclCommInitAll)
SUCCEEDS(ncclCommSplit)
SUCCEEDS(ncclCommUserRank)
SUCCEEDS(ncclGetUniqueId)
SUCCEEDS(ncclGroupEnd)
SUCCEEDS(ncclGroupStart)
SUCCEEDS(ncclRecv)
SUCCEEDS(ncclReduce)
SUCCEEDS(ncclSend)

}  // extern "C"
