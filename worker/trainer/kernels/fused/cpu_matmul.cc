// Matmuls on a CPU. LibTorch's cannot add 16-bit factors into fp32, are many times slower
// in 16 bits on most processors, and leave half of an AMD core's vectors idle.
//
// A block of B is widened and laid out in panels, which stay in the second-level cache. A few rows
// of A, in the first, then meet each panel in turn, with their sums in registers.
#include <algorithm>
#include <array>
#include <type_traits>
#include <utility>

#include "worker/trainer/kernels/fused/cpu.h"

namespace ballast::fused {
namespace {

constexpr Vectors kVectors = Vectors::BALLAST_VECTORS;
constexpr int kWidth = kVectors == Vectors::kAvx512 ? 16 : (kVectors == Vectors::kAvx2 ? 8 : 4);
// A tile's sums take 24 of 32 registers, or 12 of 16.
constexpr int kTileRows = kVectors == Vectors::kAvx512 ? 8 : 4;
constexpr int kTileVectors = 3;
constexpr int kPanel = kTileVectors * kWidth;
// The rows of A that are laid out at a time: whole cache lines, if it is transposed.
constexpr int kBand = 32;
constexpr int kDepth = 256;

using Vector [[gnu::vector_size(kWidth * sizeof(float))]] = float;

struct Scratch {
  // [panel][k][vector]
  Vector b[Matmul::Task::kMostColumns / kPanel][kDepth][kTileVectors];
  // [tile][row][k], or for a transposed A, [tile][k][row].
  float a[kBand / kTileRows][kTileRows * kDepth];
  // The sums so far, where `out` is too narrow to hold them.
  float sums[Matmul::Task::kMostRows][Matmul::Task::kMostColumns];
};

int Least(int64_t a, int64_t b) { return static_cast<int>(a < b ? a : b); }

template <typename T>
BALLAST_KERNEL void WidenRun(const T* from, int count, float* to) {
#pragma omp simd
  for (int i = 0; i < count; ++i) to[i] = Widen(from[i]);
}

// Fills up to kCount with zeros.
template <int kCount, typename T>
BALLAST_KERNEL void WidenPadded(const T* from, int count, float* to) {
  if (count >= kCount) return WidenRun(from, kCount, to);
  for (int i = 0; i < kCount; ++i) to[i] = i < count ? Widen(from[i]) : 0;
}

float* Floats(Vector& vector) { return reinterpret_cast<float*>(&vector); }

template <int kFirst, int... kLane>
BALLAST_KERNEL Vector Interleave(Vector a, Vector b, std::integer_sequence<int, kLane...> /*all*/) {
  return __builtin_shufflevector(a, b, (kFirst + (kLane / 2) + (kLane % 2 * kWidth))...);
}

// Interleaving the halves log2(kWidth) times is a transposition.
BALLAST_KERNEL void Transpose(Vector (&square)[kWidth]) {
  constexpr std::make_integer_sequence<int, kWidth> kLanes;
#pragma unroll
  for (int done = 1; done < kWidth; done *= 2) {
    Vector next[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      next[2 * i] = Interleave<0>(square[i], square[i + (kWidth / 2)], kLanes);
      next[(2 * i) + 1] = Interleave<kWidth / 2>(square[i], square[i + (kWidth / 2)], kLanes);
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) square[i] = next[i];
  }
}

template <typename T>
void LayOutB(const T* b, int64_t stride, int depth, int columns, Scratch& scratch) {
  constexpr int kRowsAhead = 4;
  for (int k = 0; k < depth; ++k, b += stride) {
    for (int column = 0; column < columns; column += kWidth) {
      __builtin_prefetch(b + (kRowsAhead * stride) + column);
      WidenPadded<kWidth>(b + column, columns - column,
                          Floats(scratch.b[column / kPanel][k][column % kPanel / kWidth]));
    }
  }
}

template <typename T>
void LayOutTransposedB(const T* b, int64_t stride, int depth, int columns, Scratch& scratch) {
  for (int column = 0; column < columns; column += kWidth, b += kWidth * stride) {
    const auto to = [&](int k) -> Vector& {
      return scratch.b[column / kPanel][k][column % kPanel / kWidth];
    };
    const int count = Least(kWidth, columns - column);
    int k = 0;
    for (; count == kWidth && k + kWidth <= depth; k += kWidth) {
      Vector square[kWidth];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        __builtin_prefetch(b + ((i + kWidth) * stride) + k);
        WidenRun(b + (i * stride) + k, kWidth, Floats(square[i]));
      }
      Transpose(square);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) to(k + i) = square[i];
    }
    for (; k < depth; ++k) {
      for (int i = 0; i < kWidth; ++i) to(k)[i] = i < count ? Widen(b[(i * stride) + k]) : 0;
    }
  }
}

template <typename T>
void LayOutA(const T* a, int64_t stride, int rows, int depth, Scratch& scratch) {
  for (int row = 0; row < rows || row % kTileRows != 0; ++row) {
    float* to = scratch.a[row / kTileRows] + (row % kTileRows * kDepth);
    if (row < rows) {
      WidenRun(a + (row * stride), depth, to);
    } else {
      memset(to, 0, depth * sizeof(float));
    }
  }
}

template <typename T>
void LayOutTransposedA(const T* a, int64_t stride, int rows, int depth, Scratch& scratch) {
  for (int k = 0; k < depth; ++k, a += stride) {
    for (int row = 0; row < rows; row += kTileRows) {
      WidenPadded<kTileRows>(a + row, rows - row, scratch.a[row / kTileRows] + (k * kTileRows));
    }
  }
}

// Memory that is needed soon. A burst of prefetches would stall, so each tile asks for a few lines
// among its sums.
struct Lookahead {
  const char* row = nullptr;
  int64_t stride = 0;
  int bytes = 0;
  int rows = 0;
  int done = 0;

  template <typename T>
  static Lookahead Of(const T* first, int64_t row_stride, int rows, int columns) {
    constexpr int kSize = sizeof(T);
    return {reinterpret_cast<const char*>(first), row_stride * kSize, columns * kSize, rows};
  }

  BALLAST_KERNEL void Step() {
    if (rows <= 0) return;
    __builtin_prefetch(row + done, 0, /*into the second level*/ 2);
    done += 64;
    if (done < bytes) return;
    done = 0;
    row += stride;
    --rows;
  }
};

// Of the tile's own results, of A's next band, and of B's next block.
using Lookaheads = std::array<Lookahead, 3>;

// Where a block's sums come from or go to.
template <typename T>
struct Place {
  T* data;
  int64_t stride;

  T* At(int row, int column) const { return data + (row * stride) + column; }
};

// to = from + factor * sums, for a whole tile. `from` may be null.
struct TileResult {
  Place<float> from;
  Place<float> to;
  float factor;
};

template <int kCount, bool kTransposed>
[[gnu::noinline]] void MultiplyTile(const float* a, const Vector (*b)[kTileVectors], int depth,
                                    Lookaheads& ahead, const TileResult& result) {
  Vector sums[kTileRows][kCount] = {};
  const auto take = [&](int64_t k) __attribute__((always_inline)) {
#pragma unroll
    for (int row = 0; row < kTileRows; ++row) {
      const float value = a[kTransposed ? (k * kTileRows) + row : (row * kDepth) + k];
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[row][i] += value * b[k][i];
    }
  };
  constexpr int kStride = 8;
  int64_t k = 0;
  for (; k + kStride <= depth; k += kStride) {
    for (Lookahead& each : ahead) each.Step();
#pragma unroll 4
    for (int i = 0; i < kStride; ++i) take(k + i);
  }
  for (; k < depth; ++k) take(k);

  using Unaligned [[gnu::aligned(alignof(float)), gnu::may_alias]] = Vector;
  const auto [from, to, factor] = result;
#pragma unroll
  for (int row = 0; row < kTileRows; ++row) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      Vector before = {};
      if (from.data != nullptr) before = *reinterpret_cast<Unaligned*>(from.At(row, i * kWidth));
      *reinterpret_cast<Unaligned*>(to.At(row, i * kWidth)) = before + (factor * sums[row][i]);
    }
  }
}

template <typename From, typename To>
BALLAST_KERNEL void PutRow(const float* sums, int count, float factor, const From* from, To* to) {
  if (from == nullptr) {
#pragma omp simd
    for (int i = 0; i < count; ++i) Store(factor * sums[i], to[i]);
    return;
  }
#pragma omp simd
  for (int i = 0; i < count; ++i) Store(Widen(from[i]) + (factor * sums[i]), to[i]);
}

struct Block {
  int rows;
  int columns;
  int depth;
  float factor;
  bool transposed;
};

// to = from + factor * (the band of A) * (the block of B). `from` may be null.
template <typename From, typename To>
void MultiplyBand(const Block& block, const Scratch& scratch, int first_row, Place<From> from,
                  Place<To> to, Lookaheads& ahead) {
  constexpr decltype(&MultiplyTile<1, false>) kTiles[2][kTileVectors] = {
      {MultiplyTile<1, false>, MultiplyTile<2, false>, MultiplyTile<3, false>},
      {MultiplyTile<1, true>, MultiplyTile<2, true>, MultiplyTile<3, true>}};
  const int end = Least(first_row + kBand, block.rows);
  for (int row = first_row; row < end; row += kTileRows) {
    const int rows = Least(kTileRows, end - row);
    for (int column = 0; column < block.columns; column += kPanel) {
      const int count = Least(kPanel, block.columns - column);
      ahead[0] = Lookahead::Of(to.At(row, column), to.stride, rows, count);
      const auto multiply = [&](const TileResult& result) {
        kTiles[block.transposed][(count - 1) / kWidth](scratch.a[(row - first_row) / kTileRows],
                                                       scratch.b[column / kPanel], block.depth,
                                                       ahead, result);
      };
      if constexpr (std::is_same_v<From, float> && std::is_same_v<To, float>) {
        if (rows == kTileRows && count % kWidth == 0) {
          multiply({.from = {from.data == nullptr ? nullptr : from.At(row, column), from.stride},
                    .to = {to.At(row, column), to.stride},
                    .factor = block.factor});
          continue;
        }
      }
      alignas(Vector) float tile[kTileRows][kPanel];
      multiply({.from = {}, .to = {tile[0], kPanel}, .factor = 1});
      for (int i = 0; i < rows; ++i) {
        const From* before = from.data == nullptr ? nullptr : from.At(row + i, column);
        if (count == kPanel) {
          PutRow(tile[i], kPanel, block.factor, before, to.At(row + i, column));
        } else {
          PutRow(tile[i], count, block.factor, before, to.At(row + i, column));
        }
      }
    }
  }
}

template <typename T>
T* Element(const Matmul::Matrix& matrix, int64_t row, int64_t column) {
  return static_cast<T*>(matrix.data) + (row * matrix.row_stride) + (column * matrix.column_stride);
}

// For a block that may reach past the end, or lie wholly beyond it.
template <typename T>
Lookahead LookaheadOf(const Matmul::Matrix& matrix, int64_t row, int64_t column, int rows,
                      int columns) {
  if (rows <= 0 || columns <= 0) return {};
  const T* first = Element<T>(matrix, row, column);
  return matrix.column_stride == 1 ? Lookahead::Of(first, matrix.row_stride, rows, columns)
                                   : Lookahead::Of(first, matrix.column_stride, columns, rows);
}

template <typename T, typename Out>
void RunTask(const Matmul& p, const Matmul::Task& task, Scratch& scratch) {
  const int64_t row = task.row;
  const int64_t column = task.column;
  Block block{.rows = task.rows,
              .columns = task.columns,
              .depth = 0,
              .factor = p.factor,
              .transposed = p.a.column_stride != 1};
  const Place<Out> out{Element<Out>(p.out, row, column), p.out.row_stride};
  const Place<Out> start{p.adds ? out.data : nullptr, out.stride};
  Place<float> sums{scratch.sums[0], Matmul::Task::kMostColumns};
  if constexpr (std::is_same_v<Out, float>) sums = out;
  // Even parts, since a shallow last one would cost as many loads and stores as a deep one.
  const int64_t parts = (p.depth + kDepth - 1) / kDepth;
  const int64_t part = (((p.depth + parts - 1) / parts) + 15) / 16 * 16;
  for (int64_t k = 0; k < p.depth; k += part) {
    block.depth = Least(part, p.depth - k);
    const T* b = Element<T>(p.b, k, column);
    if (p.b.column_stride == 1) {
      LayOutB(b, p.b.row_stride, block.depth, block.columns, scratch);
    } else {
      LayOutTransposedB(b, p.b.column_stride, block.depth, block.columns, scratch);
    }
    const int next_depth = Least(part, p.depth - k - part);
    constexpr int kBandsAhead = 6;
    Lookaheads ahead;
    for (int band = 0; band < block.rows; band += kBand) {
      const int next = band + kBand;
      ahead[1] =
          next < block.rows
              ? LookaheadOf<T>(p.a, row + next, k, Least(kBand, block.rows - next), block.depth)
              : LookaheadOf<T>(p.a, row, k + part, Least(kBand, block.rows), next_depth);
      // No sooner than it takes, or it would be evicted again.
      if (band == std::max(0, (block.rows / kBand) - kBandsAhead) * kBand) {
        ahead[2] = LookaheadOf<T>(p.b, k + part, column, next_depth, block.columns);
      }
      const T* a = Element<T>(p.a, row + band, k);
      const int rows = Least(kBand, block.rows - band);
      if (block.transposed) {
        LayOutTransposedA(a, p.a.column_stride, rows, block.depth, scratch);
      } else {
        LayOutA(a, p.a.row_stride, rows, block.depth, scratch);
      }
      const auto into = [&](auto to) {
        k == 0 ? MultiplyBand(block, scratch, band, start, to, ahead)
               : MultiplyBand(block, scratch, band, sums, to, ahead);
      };
      k + part >= p.depth ? into(out) : into(sums);
    }
  }
}

}  // namespace

template <>
void RunMatmul<kVectors>(const Matmul& matmul, const Matmul::Task& task) {
  // On the heap, or every thread of the process would get one.
  thread_local Scratch* const kScratch = new Scratch;
  WithType(matmul.type, [&](auto value) {
    using T = decltype(value);
    (matmul.wide ? RunTask<T, float> : RunTask<T, T>)(matmul, task, *kScratch);
  });
}

}  // namespace ballast::fused
