// Linked into every variant. It calls the user's function, and reports errors that the function ignores or exits on.
// The linker sends each call of a function X that is wrapped here to __wrap_X, and calls of __real_X to X itself.
#include <cuda_runtime_api.h>

#include <atomic>
#include <csetjmp>
#include <cstdio>
#include <exception>

namespace {
std::atomic<int> first_error;  // the runtime's and the driver's codes agree
thread_local std::jmp_buf *way_out;
}  // namespace

extern "C" {
void truetune_init(void **);
void truetune_entry(void **);

int truetune_note(int error) {
  int none = 0;
  first_error.compare_exchange_strong(none, error);
  return error;
}

#define WRAP_ONE(name, parameters, arguments) \
  int __real_##name parameters;               \
  int __wrap_##name parameters { return truetune_note(__real_##name arguments); }
#define WRAP(name, parameters, arguments) \
  WRAP_ONE(name, parameters, arguments) WRAP_ONE(name##_ptsz, parameters, arguments)
#define RUNTIME_SHAPE void *f, dim3 grid, dim3 block, void **values, size_t shared, void *stream
#define DRIVER_SHAPE void *f, int x, int y, int z, int i, int j, int k, int shared, void *stream, void **values

WRAP(__cudaLaunchKernel, (RUNTIME_SHAPE), (f, grid, block, values, shared, stream))
WRAP(cudaLaunchKernel, (RUNTIME_SHAPE), (f, grid, block, values, shared, stream))
WRAP(cudaLaunchCooperativeKernel, (RUNTIME_SHAPE), (f, grid, block, values, shared, stream))
WRAP(cudaLaunchKernelExC, (void *config, void *f, void **values), (config, f, values))
WRAP(cudaGraphLaunch, (void *graph, void *stream), (graph, stream))
WRAP(cuLaunchKernel, (DRIVER_SHAPE, void **extra), (f, x, y, z, i, j, k, shared, stream, values, extra))
WRAP(cuLaunchCooperativeKernel, (DRIVER_SHAPE), (f, x, y, z, i, j, k, shared, stream, values))
WRAP(cuLaunchKernelEx, (void *config, void *f, void **values, void **extra), (config, f, values, extra))
WRAP(cuGraphLaunch, (void *graph, void *stream), (graph, stream))

// Most programs exit at a CUDA error. Returning from the call instead keeps the worker, and names the error.
[[noreturn]] void __real_exit(int);
void __wrap_exit(int status) {
  if (way_out && (first_error || cudaPeekAtLastError())) std::longjmp(*way_out, 1);
  __real_exit(status);
}

// Calls the function, or without arguments the user's `init`. Returns a CUDA error, or -1 for an exception.
int truetune_run(void **arguments, char *message, size_t size) {
  std::jmp_buf here;
  cudaGetLastError();
  first_error = 0;
  try {
    way_out = &here;
    if (!setjmp(here)) (arguments ? truetune_entry : truetune_init)(arguments);
    truetune_note(cudaGetLastError());
  } catch (const std::exception &error) {
    truetune_note(-1);
    std::snprintf(message, size, "%s", error.what());
  } catch (...) {
    truetune_note(-1);
    std::snprintf(message, size, "%s", "no std::exception");
  }
  way_out = nullptr;
  const cudaError_t error = static_cast<cudaError_t>(first_error.load());
  if (first_error > 0) std::snprintf(message, size, "%s (%s)", cudaGetErrorString(error), cudaGetErrorName(error));
  return first_error;
}
}
