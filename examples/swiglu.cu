// SwiGLU in CUDA C++: python -m runner kernel=swiglu shape=tiny impl=examples/swiglu.cu:swiglu
// <torch/extension.h> could replace the first three headers, but it takes much longer to compile.
#include <ATen/Dispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>

// Each row of x holds `width` values and then their `width` gates.
template <typename T>
__global__ void swiglu_rows(const T* __restrict__ x, T* __restrict__ out, int64_t width) {
  const T* row = x + 2 * width * blockIdx.x;
  for (int64_t column = threadIdx.x; column < width; column += blockDim.x) {
    const float value = row[column], gate = row[width + column];
    out[width * blockIdx.x + column] = value * gate / (1.f + expf(-gate));
  }
}

// x is [..., 2F] and the result [..., F]. `threads` is a knob: +backend.threads=128,256,512
at::Tensor swiglu(const at::Tensor& x, int threads = 256) {
  TORCH_CHECK_NOT_IMPLEMENTED(x.is_cuda() && x.is_contiguous(), "takes contiguous CUDA tensors");
  const c10::cuda::CUDAGuard guard(x.device());
  auto sizes = x.sizes().vec();
  const int64_t width = sizes.back() /= 2;
  at::Tensor out = at::empty(sizes, x.options());
  if (out.numel() == 0) return out;
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "swiglu", [&] {
    swiglu_rows<<<out.numel() / width, threads, 0, c10::cuda::getCurrentCUDAStream()>>>(
        x.const_data_ptr<scalar_t>(), out.mutable_data_ptr<scalar_t>(), width);
  });
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return out;
}
