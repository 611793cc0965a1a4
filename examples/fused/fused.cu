// One block takes one row: it orders the row by key, keeps a running total of the weights in that order,
// and reports the largest totals. Every step stays on the chip.
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_scan.cuh>

// Parameters: THREADS, ITEMS (per thread), BITS, SCAN (an index into ALGORITHMS) and REUSE (0 or 1).
constexpr cub::BlockScanAlgorithm ALGORITHMS[] = {
    cub::BLOCK_SCAN_RAKING, cub::BLOCK_SCAN_RAKING_MEMOIZE, cub::BLOCK_SCAN_WARP_SCANS};

using Argsort = cub::BlockRadixSort<unsigned, THREADS, ITEMS, int, BITS>;
using Scan = cub::BlockScan<int, THREADS, ALGORITHMS[SCAN]>;
using TopK = cub::BlockRadixSort<int, THREADS, ITEMS, cub::NullType, BITS>;

#if REUSE
union Storage {
#else
struct Storage {
#endif
    Argsort::TempStorage argsort;
    Scan::TempStorage scan;
    TopK::TempStorage top_k;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    fused(int *order, int *totals, int *top, const unsigned *keys, const int *weights, int columns, int k) {
    __shared__ Storage storage;
    const size_t row = size_t(blockIdx.x) * columns;
    const int first = threadIdx.x * ITEMS;

    // The sort is stable, so padding with the largest key stays behind the row.
    unsigned key[ITEMS];
    int column[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
        column[i] = first + i;
        key[i] = first + i < columns ? keys[row + first + i] : ~0u;
    }
    Argsort(storage.argsort).Sort(key, column);

    int total[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; i++) total[i] = first + i < columns ? weights[row + column[i]] : 0;
    if (REUSE) __syncthreads();
    Scan(storage.scan).InclusiveSum(total, total);

#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
        if (first + i < columns) {
            order[row + first + i] = column[i];
            totals[row + first + i] = total[i];
        } else {
            total[i] = -2147483647 - 1;
        }
    }
    if (REUSE) __syncthreads();
    TopK(storage.top_k).SortDescending(total);

#pragma unroll
    for (int i = 0; i < ITEMS; i++)
        if (first + i < k) top[size_t(blockIdx.x) * k + first + i] = total[i];
}
