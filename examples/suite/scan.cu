// Prefix sums within tiles, by cub::BlockScan, as an NVBench benchmark:
//
//     truetune suite examples/suite
//
// %RANGE% TUNE_THREADS tpb 128:512:128
// %RANGE% TUNE_ITEMS ipt 3:15:3
// %RANGE% TUNE_LOAD ld 0:2:1

#include <cub/block/block_load.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/block/block_store.cuh>
#include <nvbench/nvbench.cuh>

#if TUNE_BASE  // the shipped tuning
#define TUNE_THREADS 128
#define TUNE_ITEMS 4
#define TUNE_LOAD 0
#endif

constexpr int threads = TUNE_THREADS, items = TUNE_ITEMS, tile = threads * items;
constexpr cub::BlockLoadAlgorithm loads[] = {
    cub::BLOCK_LOAD_DIRECT, cub::BLOCK_LOAD_TRANSPOSE, cub::BLOCK_LOAD_WARP_TRANSPOSE};
constexpr cub::BlockStoreAlgorithm stores[] = {
    cub::BLOCK_STORE_DIRECT, cub::BLOCK_STORE_TRANSPOSE, cub::BLOCK_STORE_WARP_TRANSPOSE};

// The largest tiles of 64-bit items need more shared memory than a block may declare, and fail to build.
template <typename T>
__global__ void __launch_bounds__(threads) scan_tiles(const T *in, T *out, int count) {
  using Load = cub::BlockLoad<T, threads, items, loads[TUNE_LOAD]>;
  using Scan = cub::BlockScan<T, threads, cub::BLOCK_SCAN_WARP_SCANS>;
  using Store = cub::BlockStore<T, threads, items, stores[TUNE_LOAD]>;
  __shared__ union {
    typename Load::TempStorage load;
    typename Scan::TempStorage scan;
    typename Store::TempStorage store;
  } storage;

  const int first = blockIdx.x * tile, valid = min(tile, count - first);
  T values[items];
  Load(storage.load).Load(in + first, values, valid, T{});
  __syncthreads();
  Scan(storage.scan).InclusiveSum(values, values);
  __syncthreads();
  Store(storage.store).Store(out + first, values, valid);
}

template <typename T>
void scan(nvbench::state &state, nvbench::type_list<T>) {
  const int count = static_cast<int>(state.get_int64("Elements{io}"));
  T *in, *out;
  NVBENCH_CUDA_CALL(cudaMalloc(&in, count * sizeof(T)));
  NVBENCH_CUDA_CALL(cudaMalloc(&out, count * sizeof(T)));
  NVBENCH_CUDA_CALL(cudaMemset(in, 1, count * sizeof(T)));
  state.add_global_memory_reads<T>(count);
  state.add_global_memory_writes<T>(count);

  state.exec(nvbench::exec_tag::gpu | nvbench::exec_tag::no_batch, [&](nvbench::launch &launch) {
    scan_tiles<<<(count + tile - 1) / tile, threads, 0, launch.get_stream()>>>(in, out, count);
  });

  NVBENCH_CUDA_CALL(cudaGetLastError());  // a launch that was refused would otherwise look very fast
  NVBENCH_CUDA_CALL(cudaFree(in));
  NVBENCH_CUDA_CALL(cudaFree(out));
}

#ifdef TUNE_T  // a variant holds one type; base holds all
using types = nvbench::type_list<TUNE_T>;
#else
using types = nvbench::type_list<nvbench::uint32_t, nvbench::uint64_t>;
#endif

NVBENCH_BENCH_TYPES(scan, NVBENCH_TYPE_AXES(types))
    .set_name("base")
    .set_type_axes_names({"T{ct}"})
    .add_int64_power_of_two_axis("Elements{io}", nvbench::range(16, 28, 4));
