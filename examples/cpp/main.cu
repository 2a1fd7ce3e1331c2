// Calls a dense, a fused and an FP8 kernel, and checks each against the CPU. docs/deploying.md builds it.
#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "dense.h"
#include "fp8.h"
#include "fused.h"

using bf16 = __nv_bfloat16;
using cutebuild::Status;

constexpr int M = 300, N = 520, K = 272;

void check(cudaError_t error) {
  if (error) std::fprintf(stderr, "%s\n", cudaGetErrorString(error)), std::exit(2);
}

void check(Status status) {
  if (status != Status::success) std::fprintf(stderr, "%s\n", cutebuild::last_error.c_str()), std::exit(2);
}

// Small integers, so that the product is exact, on the host and on the GPU.
template <class T>
struct Array {
  std::vector<T> host;
  T* device;

  explicit Array(size_t count) : host(count) {
    static std::mt19937 random;
    for (T& x : host) x = T(float(int(random() % 7) - 3));
    check(cudaMalloc(&device, count * sizeof(T)));
    check(cudaMemcpy(device, host.data(), count * sizeof(T), cudaMemcpyHostToDevice));
  }
  ~Array() { cudaFree(device); }
  float operator[](size_t i) const { return float(host[i]); }
};

template <class T, class Epilogue>
bool agrees(const char* name, const Array<T>& x, const Array<T>& w, Array<bf16>& y, Epilogue epilogue) {
  check(cudaMemcpy(y.host.data(), y.device, M * N * sizeof(bf16), cudaMemcpyDeviceToHost));
  int wrong = 0;
  for (int m = 0; m < M; ++m)
    for (int n = 0; n < N; ++n) {
      float sum = 0;
      for (int k = 0; k < K; ++k) sum += x[m * K + k] * w[n * K + k];
      wrong += y[m * N + n] != float(bf16(epilogue(sum, m, n)));
    }
  std::printf("%s: %d of %d values are wrong\n", name, wrong, M * N);
  return !wrong;
}

int main() {
  dense::Arguments plain;
  plain.m = M, plain.n = N, plain.k = K;
  size_t workspace_bytes;  // these three kernels need none
  check(dense::get_workspace_size(plain, workspace_bytes));

  Array<bf16> x(M * K), w(N * K), residual(M * N), bias(N), y(M * N);
  Array<__nv_fp8_e4m3> x8(M * K), w8(N * K);
  Array<float> scale(1);
  cudaStream_t stream;
  check(cudaStreamCreate(&stream));

  plain.a = {x.device, K}, plain.b = {w.device, K}, plain.d = {y.device, N};
  check(dense::run(plain, stream));
  bool right = agrees("dense", x, w, y, [](float sum, int, int) { return sum; });

  fused::Arguments layer;
  layer.m = M, layer.n = N, layer.k = K, layer.alpha = 0.5f, layer.beta = 2;
  layer.a = {x.device}, layer.b = {w.device}, layer.d = {y.device};
  layer.c = {residual.device}, layer.bias = {bias.device};
  check(fused::run(layer, stream));
  right &= agrees("fused", x, w, y, [&](float sum, int m, int n) {
    return std::max(0.5f * sum + 2 * residual[m * N + n] + bias[n], 0.0f);
  });

  const float quarter = 0.25f;
  check(cudaMemcpy(scale.device, &quarter, sizeof quarter, cudaMemcpyHostToDevice));
  fp8::Arguments narrow;
  narrow.m = M, narrow.n = N, narrow.k = K;
  narrow.a = {x8.device}, narrow.b = {w8.device}, narrow.d = {y.device};
  narrow.a_global_scale = {scale.device};  // B's is left out, and so is 1
  check(fp8::run(narrow, stream));
  right &= agrees("fp8", x8, w8, y, [&](float sum, int, int) { return quarter * sum; });

  plain.a = {x.host.data()};
  right &= dense::run(plain, stream) == Status::invalid_pointer;
  std::printf("a host pointer is refused: %s\n", cutebuild::last_error.c_str());
  return !right;
}
