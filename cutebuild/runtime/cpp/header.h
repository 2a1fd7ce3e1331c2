// A GEMM from cutebuild. Link $name.o, libcute_dsl_runtime and libtvm_ffi. Needs C++17.
//
$request
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <tvm/ffi/c_api.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>

#ifndef CUTEBUILD_TYPES_1
#define CUTEBUILD_TYPES_1
namespace cutebuild {

enum class Status {
  success,
  invalid_size,
  invalid_pointer,  // null, or not memory of the current GPU
  invalid_stride,
  misaligned,
  overlap,  // an output shares memory with itself or with another tensor
  invalid_value,
  workspace_too_small,
  wrong_gpu,
  earlier_fault,  // an earlier launch met a bad value on the device, such as an offset out of range
  cuda_error,
};

// Strides count elements, or bytes for the types of 4 and 6 bits.
template <class Void>
struct Tensor {
  Void* data = nullptr;
  std::optional<int64_t> stride{};        // the leading dimension, or a vector's step. Default: packed
  std::optional<int64_t> batch_stride{};  // needed if there are several batches. 0: they share the tensor
  int64_t inner_stride = 1;               // only f32 block scales may have another
};
using Input = Tensor<const void>;
using Output = Tensor<void>;

// Why this thread's last call failed.
inline thread_local std::string last_error;

}  // namespace cutebuild
#endif

extern "C" int __tvm_ffi_$symbol(void*, const TVMFFIAny*, int32_t, TVMFFIAny*);
extern "C" cudaError_t __cute_internal_${symbol}_cuda_init(cudaLibrary_t*);

namespace $name {

struct Arguments {
  int64_t m = -1, n = -1, k = -1;  // A is m by k, and B is k by n
  int64_t batches = 1;             // or groups
$fields
  void* workspace = nullptr;  // device memory that no other running launch uses: see get_workspace_size
  size_t workspace_bytes = 0;
  int max_sms = 0;  // 0: all of them
};

namespace detail {

using cutebuild::Status;

$constants

constexpr int64_t kMaxExtent = INT32_MAX, kMaxPitch = (int64_t(1) << 40) - 1, kTouchedBytes = 128 << 10;

inline int64_t ceil_div(int64_t x, int64_t y) { return (x + y - 1) / y; }
inline int64_t round_up(int64_t x, int64_t y) { return ceil_div(x, y) * y; }
inline std::string text(int64_t x) { return std::to_string(x); }

inline Status fail(Status status, std::string why) {
  cutebuild::last_error = std::move(why);
  return status;
}

// What a launch needs of its GPU. It is found once, and kept for good: a CUDA graph may refer to it.
struct Device {
  int resident_clusters = 0;
  const float* zero_and_one = nullptr;
  volatile uint64_t* fault_word = nullptr;
};

enum Flag : unsigned {
  kVector = 1,
  kOneValue = 2,  // a vector whose stride is 0 by default
  kContiguous = 4,
  kWritten = 8,
  kSharable = 16,  // batches may write the same one
  kZeroed = 32,    // before the launch
  kZeroedIfEmpty = 64,
  kDefaultZero = 128,
  kDefaultOne = 256,
  kGathered = 512,
  kOverread = 1024,  // by Blackwell's TMA, if its strides make it look large
  kStaged = 2048,    // its tensor map has one more axis
};

struct Spec {
  const char* name;
  int bits, alignment, granule;
  unsigned flags;
  int address, pitch, batch_pitch, block_pitch;  // places among the kernel's arguments, or -1
  int in_place_with;                             // the place of the output that it may be, or -1
};

// One tensor's memory. Everything is in bytes.
struct Span {
  Spec spec;
  int64_t start, line, lines, pitch, batches, batch_pitch;
  bool is_overread;

  int64_t bytes() const { return (batches - 1) * batch_pitch + (lines - 1) * pitch + line; }

  bool overlaps_itself() const {
    int64_t count = spec.flags & kSharable && !batch_pitch ? 1 : batches;
    bool lines_first = pitch <= batch_pitch;
    int64_t counts[] = {lines_first ? lines : count, lines_first ? count : lines};
    int64_t steps[] = {std::min(pitch, batch_pitch), std::max(pitch, batch_pitch)}, reach = line;
    for (int i = 0; i < 2; ++i) {
      if (counts[i] > 1 && steps[i] < reach) return true;
      reach += (counts[i] - 1) * steps[i];
    }
    return false;
  }

  // Column ranges of one buffer lie between each other's lines without meeting.
  bool overlaps(const Span& other) const {
    if (start >= other.start + other.bytes() || other.start >= start + bytes()) return false;
    if (!pitch || other.pitch != pitch || batch_pitch % pitch || other.batch_pitch % pitch) return true;
    int64_t gap = ((other.start - start) % pitch + pitch) % pitch;
    return gap < line || gap + other.line > pitch;
  }

  bool is_in_place_with(const Span& other) const {
    return spec.in_place_with == other.spec.address && start == other.start && line == other.line &&
           pitch == other.pitch && batch_pitch == other.batch_pitch;
  }
};

// The kernel's arguments for one call. Making them needs no GPU. The first fault found is kept.
struct Launch {
  Status status = Status::success;
  TVMFFIAny values[kArguments + 1] = {};
  Span spans[kTensors] = {};
  int tensors = 0;
  bool is_empty = false;
  int64_t partial_bytes = 0, counters = 0;

  Launch() {
    for (int place = 0; place < kArguments; ++place) set(place, int64_t(0));
  }

  bool refuse(Status why, std::string message) {
    if (status == Status::success) status = fail(why, std::move(message));
    return false;
  }

  void set(int place, int64_t value) {
    if (place >= 0) values[place].type_index = kTVMFFIInt, values[place].v_int64 = value;
  }

  void set_real(int place, double value) {
    values[place].type_index = kTVMFFIFloat, values[place].v_float64 = value;
  }

  template <class T>
  T given(const char* name, const std::optional<T>& value) {
    if (!value) refuse(Status::invalid_value, std::string(name) + " is not set, and this kernel needs it");
    return value.value_or(T());
  }

  bool extent(const char* name, int64_t size, int64_t least, int64_t unit = 1) {
    if (least <= size && size <= kMaxExtent && size % unit == 0) return true;
    return refuse(Status::invalid_size,
                  name + (" is " + text(size)) + ", and it must be from " + text(least) + " to 2^31 - 1" +
                      (unit > 1 ? " and a multiple of " + text(unit) + ": pad it" : ""));
  }

  size_t workspace_bytes() const { return round_up(partial_bytes, 16) + 4 * counters; }

  // `x` has that many lines of `length` contiguous elements, in each of that many batches.
  template <class Void>
  bool tensor(const Spec& spec, const cutebuild::Tensor<Void>& x, int64_t lines, int64_t length,
              int64_t batches, const Device& device) {
    auto bad = [&](Status why, std::string message) { return refuse(why, spec.name + message); };
    unsigned flags = spec.flags;
    if (!lines || !length || !batches || (is_empty && !(flags & (kZeroed | kZeroedIfEmpty)))) return true;
    if (!x.data && flags & (kDefaultZero | kDefaultOne)) {
      set(spec.address, int64_t(device.zero_and_one) + (flags & kDefaultOne ? 4 : 0));
      return true;
    }
    if (!x.data) return bad(Status::invalid_pointer, " is null, and this kernel needs it");
    if (int64_t(x.data) % spec.alignment)
      return bad(Status::misaligned, " must start on a boundary of " + text(spec.alignment) + " bytes");
    if (length % spec.granule)
      return bad(Status::invalid_size, " has " + text(length) + " elements in a line: pad them with zeros to " +
                                           text(round_up(length, spec.granule)));
    if (batches > 1 && !x.batch_stride)
      return bad(Status::invalid_stride, " needs a batch_stride, which is 0 if the batches share it");
    int64_t unit = std::max(spec.bits / 8, 1), packed = ceil_div(length * spec.bits, 8 * unit);
    int64_t stride = lines > 1 ? x.stride.value_or(flags & kOneValue ? 0 : packed) : 0;
    int64_t batch_stride = batches > 1 ? *x.batch_stride : 0;
    if ((spec.block_pitch < 0 && x.inner_stride != 1) || (flags & kContiguous && lines > 1 && stride != 1))
      return bad(Status::invalid_stride, " must be contiguous in its innermost dimension");
    int64_t most = (flags & kGathered ? kMaxExtent : kMaxPitch) / unit;
    int64_t steps[][2] = {{stride, lines}, {batch_stride, batches}, {x.inner_stride, length}};
    for (int i = 0; i < 3; ++i) {
      auto [step, count] = steps[i];
      int64_t limit = std::min(i ? kMaxPitch / unit : most, (int64_t(1) << 55) / count);
      if (step < 0 || step > limit)
        return bad(Status::invalid_stride,
                   " has a stride of " + text(step) + ", and it must be from 0 to " + text(limit));
      if (i < 2 && step * unit % spec.alignment)
        return bad(Status::misaligned, " has a stride of " + text(step) + ", and it must be a multiple of " +
                                           text(spec.alignment / unit) + ": pad it");
    }
    int64_t line = ((packed - 1) * x.inner_stride + 1) * unit;
    int64_t pitch = lines > 1 || flags & kVector ? stride * unit : round_up(line, spec.alignment);
    Span span{spec, int64_t(x.data), line, lines, pitch, batches, batch_stride * unit, false};
    Span own = span;
    if (x.inner_stride > 1 && stride == 1)  // transposed scales
      own.line = lines * unit, own.lines = length, own.pitch = x.inner_stride * unit;
    if (flags & kWritten && (own.overlaps_itself() || (length > 1 && !x.inner_stride)))
      return bad(Status::overlap, " is written, and its strides make some of its elements share memory");
    double depth = flags & kStaged ? kStageK : 1;
    double apparent = std::max({double(line) * lines * depth * (batch_stride ? batches : 1),
                                span.bytes() + pitch * (depth - 1), pitch * std::max<double>(lines, depth),
                                double(span.batch_pitch) * batches});
    span.is_overread = flags & kOverread && apparent >= kTouchedBytes && span.bytes() < kTouchedBytes;
    for (int i = 0; i < tensors; ++i) {
      const Span& other = spans[i];
      if ((flags | other.spec.flags) & kWritten && span.overlaps(other) && !span.is_in_place_with(other))
        return bad(Status::overlap, std::string(" shares memory with ") + other.spec.name +
                                        ", and one of them is written while the other is in use");
    }
    spans[tensors++] = span;
    set(spec.address, span.start);
    set(spec.pitch, span.pitch);
    set(spec.batch_pitch, span.batch_pitch);
    set(spec.block_pitch, x.inner_stride * unit);
    return true;
  }

  // How many clusters to launch, the height of their raster group, and where the parts of a split K meet.
  bool order_tiles(const Arguments& args, int64_t resident) {
    if (args.max_sms && !kPersistent)
      return refuse(Status::invalid_value, "max_sms needs a kernel with a persistent scheduler: leave it 0");
    if (args.max_sms && args.max_sms < kClusterSize)
      return refuse(Status::invalid_value, "max_sms must be 0, or at least " + text(kClusterSize));
    if (args.max_sms) resident = std::min<int64_t>(resident, args.max_sms / kClusterSize);
    int64_t grid[] = {ceil_div(kSwapped ? args.n : args.m, kClusterTile[0]),
                      ceil_div(kSwapped ? args.m : args.n, kClusterTile[1])};
    double count = kTilesPerGroup ? (grid[kSwapped] + double(args.batches) * kTilesPerGroup) * grid[!kSwapped]
                                  : double(grid[0]) * grid[1] * args.batches;
    if (count * kClusterSize * kSplitK > kMaxExtent)
      return refuse(Status::invalid_size, "the problem has more than 2^31 - 1 tiles: split it");
    int64_t tiles = int64_t(count), lines = grid[kRasterAxis];
    double square = std::sqrt(double(resident) * kClusterTile[1 - kRasterAxis] / kClusterTile[kRasterAxis]);
    int64_t band = kTilesPerGroup ? ceil_div(std::llrint(3 * square), 2)
                                  : ceil_div(lines, std::clamp<int64_t>(std::llrint(lines / square), 1, lines));
    int64_t pieces = tiles * (kPartialBytes ? kSplitK : 1);
    int64_t clusters = kPersistent ? std::min(pieces * kPiecesPerTile, resident) : pieces;
    set(kClusters, clusters);
    set(kBand, kSwizzle ? std::min(kSwizzle, lines) : band);
    if (kPartialBytes) {
      int64_t split = kPiecesPerTile > 1 ? std::min(tiles, clusters) : tiles;
      partial_bytes = (kPiecesPerTile > 1 ? split + clusters : tiles * kSplitK) * kClusterWarps * kPartialBytes;
      counters = split * kClusterWarps;
    }
    return true;
  }

  // Room in the workspace for one of the epilogue's sums.
  bool sum(const Arguments& args, int64_t record, int partials_at, int counters_at, int slots_at) {
    int64_t rows = ceil_div(args.m, kSumTile[0]), across = ceil_div(args.n, kSumTile[1]) * kCtaWarps;
    int64_t slots = (kTilesPerGroup ? rows + args.batches : rows * args.batches) * across;
    set(partials_at, partial_bytes);
    set(counters_at, 4 * counters);
    set(slots_at, kTilesPerGroup ? 0 : rows * across);
    partial_bytes += round_up(4 * slots * record, 16);
    return extent("the number of partial sums", counters += slots, 0);
  }

  bool sizes(const Arguments& args, const Device& device) {
    if (!(extent("m", args.m, 0) && extent("n", args.n, kLeastN, kUnitN) && extent("k", args.k, 1) &&
          extent("batches", args.batches, 0)))
      return false;
    is_empty = !args.m || !args.n || !args.batches;
    return is_empty || (order_tiles(args, device.resident_clusters)$sums);
  }

  bool bind(const Arguments& args, const Device& device) {
    if (!sizes(args, device)) return false;
    const int64_t m = args.m, n = args.n, k = args.k, batches = args.batches;
$bindings
    set(kFaultWord, int64_t(device.fault_word));
    if (status != Status::success || !workspace_bytes()) return status == Status::success;
    if (!args.workspace || args.workspace_bytes < workspace_bytes())
      return refuse(Status::workspace_too_small, "this call needs a workspace of " + text(workspace_bytes()) +
                                                     " bytes: see get_workspace_size");
    set(kPartials, int64_t(args.workspace));
    set(kCounters, int64_t(args.workspace) + round_up(partial_bytes, 16));
    return tensor({"workspace", 8, 16, 1, kWritten, -1, -1, -1, -1, -2}, cutebuild::Output{args.workspace}, 1,
                  workspace_bytes(), 1, device);
  }
};

#define CUTEBUILD_CUDA(call)                                                                  \
  if (cudaError_t error = (call)) {                                                           \
    return detail::fail(cutebuild::Status::cuda_error,                                        \
                        std::string(#call " gave ") + cudaGetErrorName(error));               \
  }

// A function of the driver, so that a program need not link libcuda.
template <class Function>
Function driver(const char* name) {
  void* found = nullptr;
  cudaGetDriverEntryPointByVersion(name, &found, 13000, cudaEnableDefault, nullptr);
  return reinterpret_cast<Function>(found);
}

inline Status set_up(int index, Device& device) {
  int major = 0, minor = 0, sms = 0;
  CUTEBUILD_CUDA(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, index))
  CUTEBUILD_CUDA(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, index))
  CUTEBUILD_CUDA(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, index))
  if (major != kArch / 10 || (kIsFamily ? minor < kArch % 10 : minor != kArch % 10))
    return fail(Status::wrong_gpu, "this kernel was built for $target, and the current GPU is sm" +
                                       text(10 * major + minor) + ": build it with that arch");
  int resident = std::max<int>(sms / kClusterSize, 1);
  if (!kHasFallbackCluster) {
    cudaLibrary_t library;
    cudaKernel_t kernel;
    CUTEBUILD_CUDA(__cute_internal_${symbol}_cuda_init(&library))
    CUTEBUILD_CUDA(cudaLibraryGetKernel(&kernel, library, "$kernel"))
    CUTEBUILD_CUDA(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSmemBytes))
    if (kHasClusters) {
      cudaLaunchAttribute cluster{};
      cluster.id = cudaLaunchAttributeClusterDimension;
      cluster.val.clusterDim = {kClusterSize, 1, 1};
      cudaLaunchConfig_t config{dim3(kClusterSize), dim3(kThreads), kSmemBytes, nullptr, &cluster, 1};
      CUTEBUILD_CUDA(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1))
      CUTEBUILD_CUDA(cudaOccupancyMaxActiveClusters(&resident, kernel, &config))
    } else {
      CUTEBUILD_CUDA(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, kThreads, kSmemBytes))
      resident *= sms;
    }
    if (resident < 1) return fail(Status::wrong_gpu, "this GPU cannot hold one cluster: build with a smaller one");
  }
  const float values[] = {0, 1};
  void *constants, *word;
  cudaStream_t own;
  CUTEBUILD_CUDA(cudaMalloc(&constants, sizeof values))
  CUTEBUILD_CUDA(cudaStreamCreateWithFlags(&own, cudaStreamNonBlocking))
  CUTEBUILD_CUDA(cudaMemcpyAsync(constants, values, sizeof values, cudaMemcpyHostToDevice, own))
  CUTEBUILD_CUDA(cudaStreamSynchronize(own))
  CUTEBUILD_CUDA(cudaStreamDestroy(own))
  CUTEBUILD_CUDA(cudaHostAlloc(&word, 8, cudaHostAllocMapped))
  device = {resident, static_cast<float*>(constants), static_cast<uint64_t*>(word)};
  *device.fault_word = 0;
  return Status::success;
}

// The launcher aborts the process if the thread has no working context, so that is made sure of first.
inline Status current_device(int& index, Device& device) {
  CUTEBUILD_CUDA(cudaGetDevice(&index))
  static const auto probe = driver<CUresult (*)(CUfunc_cache*)>("cuCtxGetCacheConfig");
  CUfunc_cache unused;
  if (!probe) return fail(Status::cuda_error, "this kernel needs an NVIDIA driver for CUDA 13");
  if (probe(&unused)) {
    CUTEBUILD_CUDA(cudaSetDevice(index))
    if (CUresult error = probe(&unused))
      return fail(Status::cuda_error, "an earlier kernel failed with CUDA error " + text(error));
  }
  static std::mutex mutex;
  static std::map<int, Device> devices;
  std::lock_guard<std::mutex> held(mutex);
  Status status = Status::success;
  if (!devices[index].resident_clusters) {
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;  // the first call may be in a graph's capture
    CUTEBUILD_CUDA(cudaThreadExchangeStreamCaptureMode(&mode))
    status = set_up(index, devices[index]);
    cudaThreadExchangeStreamCaptureMode(&mode);
  }
  device = devices[index];
  return status;
}

inline Status check_memory(const Span& span, int index) {
  cudaPointerAttributes memory;
  CUTEBUILD_CUDA(cudaPointerGetAttributes(&memory, reinterpret_cast<void*>(span.start)))
  if (memory.type == cudaMemoryTypeUnregistered || (memory.type == cudaMemoryTypeDevice && memory.device != index))
    return fail(Status::invalid_pointer, span.spec.name + (" is not memory of GPU " + text(index)));
  if (span.is_overread) {
    static const auto range = driver<CUresult (*)(CUdeviceptr*, size_t*, CUdeviceptr)>("cuMemGetAddressRange");
    CUdeviceptr base;
    size_t size;
    if (!range || range(&base, &size, span.start) || int64_t(base + size) - span.start < kTouchedBytes)
      return fail(Status::invalid_stride,
                  span.spec.name + std::string(" has strides with which this GPU may touch 128 KiB from its "
                                               "address: allocate that much"));
  }
  return Status::success;
}

}  // namespace detail

// The bytes of workspace that a call of these sizes needs on the current GPU. Most kernels need none.
[[nodiscard]] inline cutebuild::Status get_workspace_size(const Arguments& args, size_t& bytes) {
  int index;
  detail::Device device;
  if (auto status = detail::current_device(index, device); status != cutebuild::Status::success) return status;
  detail::Launch launch;
  bytes = launch.sizes(args, device) ? launch.workspace_bytes() : 0;
  return launch.status;
}

// Checks the arguments, and launches on the current GPU. Any thread may call it, and a graph may capture it.
[[nodiscard]] inline cutebuild::Status run(const Arguments& args, cudaStream_t stream = nullptr) {
  using namespace detail;
  int index;
  Device device;
  if (Status status = current_device(index, device); status != Status::success) return status;
  if (uint64_t word = *device.fault_word) {
    *device.fault_word = 0;
    return fail(Status::earlier_fault, std::string("an earlier launch found a bad value, and its result is "
                                                   "wrong: ") + fault_name(word & 0xff));
  }
  Launch launch;
  if (!launch.bind(args, device)) return launch.status;
  for (int i = 0; i < launch.tensors; ++i)
    if (Status status = check_memory(launch.spans[i], index); status != Status::success) return status;
  for (int i = 0; i < launch.tensors; ++i) {
    const Span& x = launch.spans[i];
    for (int64_t batch = 0; (launch.is_empty || x.spec.flags & kZeroed) && batch < x.batches; ++batch) {
      void* start = reinterpret_cast<void*>(x.start + batch * x.batch_pitch);
      CUTEBUILD_CUDA(cudaMemset2DAsync(start, std::max(x.pitch, x.line), 0, x.line, x.lines, stream))
    }
  }
  if (launch.is_empty) return Status::success;
  if (launch.counters) {
    void* counters = static_cast<char*>(args.workspace) + round_up(launch.partial_bytes, 16);
    CUTEBUILD_CUDA(cudaMemsetAsync(counters, 0, 4 * launch.counters, stream))
  }
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
  if (!stream) stream = cudaStreamPerThread;
#endif
  launch.set(kArguments, int64_t(stream));
  TVMFFIAny result{};
  if (!__tvm_ffi_$symbol(nullptr, launch.values, kArguments + 1, &result)) return Status::success;
  TVMFFIObjectHandle error = nullptr;
  TVMFFIErrorMoveFromRaised(&error);
  TVMFFIByteArray message = TVMFFIErrorGetCellPtr(error)->message;
  fail(Status::cuda_error, std::string(message.data, message.size));
  TVMFFIObjectDecRef(error);
  return Status::cuda_error;
}

#undef CUTEBUILD_CUDA

}  // namespace $name
