// Kernels whose time grows with n, and which all end by themselves. Each takes (float *out, int n).
// out[0] counts the threads that went on with a value nobody wrote; a thread that finishes writes its own slot.
#define KERNEL(name) extern "C" __global__ void name(float *out, int n)

__device__ __forceinline__ void finish(float *out, float x) {
    out[1 + (blockIdx.x * blockDim.x + threadIdx.x) % 1024] = x;
}

__device__ __forceinline__ float churn(float x, int n) {
    for (int i = 0; i < n; i++) x = x * 0.999f + 1.0f;
    return x;
}

KERNEL(tight) { finish(out, churn(1.0f, n)); }

KERNEL(not_unrolled) {
    float x = 1.0f;
#pragma unroll 1
    for (int i = 0; i < n; i++) x = x * 0.999f + 1.0f;
    finish(out, x);
}

KERNEL(barriers) {
    __shared__ float ring[256];
    float x = threadIdx.x;
    for (int i = 0; i < n; i++) {
        ring[threadIdx.x] = x;
        __syncthreads();
        x = ring[(threadIdx.x + 33) % 256] * 0.999f + 1.0f;
        __syncthreads();
    }
    finish(out, x);
}

KERNEL(shuffles) {
    float x = threadIdx.x;
    for (int i = 0; i < n; i++) x = __shfl_xor_sync(~0u, x, 1) * 0.999f + 1.0f;
    finish(out, x);
}

KERNEL(no_loop) {
    __nanosleep(n);
    finish(out, 1.0f);
}

KERNEL(spin) {  // waits for a flag that never comes, for n thousand cycles
    if (threadIdx.x == 0) {
        long long end = clock64() + 1000ll * n;
        while (*(volatile float *)out == 0 && clock64() < end) {}
    }
    __syncthreads();
    finish(out, 1.0f);
}

KERNEL(long_turns) {
    for (int i = 0; i < n; i++) __nanosleep(500000);
    finish(out, 1.0f);
}

KERNEL(shared_index) {  // one warp is slow to write the index that the others wait for
    __shared__ int index;
    if (threadIdx.x == 0) index = -1;
    __syncthreads();
    if (threadIdx.x < 32) {
        float x = churn(1.0f, n);
        if (threadIdx.x == 0) index = x > 0;
    }
    __syncthreads();
    if (index != 1) atomicAdd(out, 1.0f);
    finish(out, 1.0f);
}

KERNEL(shuffled_index) {  // one lane is slow to find the index that the others ask it for
    int index = -1;
    if (threadIdx.x % 32 == 0) index = churn(1.0f, n) > 0 ? 12345 : 0;
    if (__shfl_sync(~0u, index, 0) != 12345) atomicAdd(out, 1.0f);
    finish(out, 1.0f);
}

__device__ __noinline__ float far_churn(float x, int n) { return churn(x, n); }

KERNEL(called) { finish(out, far_churn(1.0f, n)); }

__device__ __noinline__ float tree(float x, int depth) {
    if (depth == 0) return x * 0.999f + 1.0f;
    return tree(tree(tree(tree(x, depth - 1), depth - 1), depth - 1), depth - 1) + 1.0f;
}

KERNEL(recursive) { finish(out, tree(1.0f, n)); }

__device__ __forceinline__ float assembly_churn(float x, int n) {
    asm volatile("{ .reg .pred p; .reg .s32 i; mov.s32 i, 0; AGAIN: fma.rn.f32 %0, %0, 0f3F7FBE77, 0f3F800000;"
                 "add.s32 i, i, 1; setp.ge.s32 p, i, %1; /* } */ @!p bra AGAIN;}"
                 : "+f"(x) : "r"(n));
    return x;
}

KERNEL(assembly) { finish(out, assembly_churn(assembly_churn(1.0f, 3), n)); }

KERNEL(counted_barrier) {  // has no twin
    float x = churn(1.0f, n);
    asm volatile("bar.sync 1, 64;");
    finish(out, x);
}
