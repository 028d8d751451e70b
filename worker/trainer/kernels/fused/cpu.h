// The CPU's kernels. cpu_rows.cc and cpu_matmul.cc are compiled once for each instruction set.
#pragma once

#include <string_view>
#include <vector>

#include "worker/trainer/kernels/fused/work.h"

namespace ballast::fused {

// out = factor * a * b, plus `out` itself if `adds`. Each sum is in fp32 and is rounded once, as
// tensor cores do it, in an order that depends on `depth` alone.
struct Matmul {
  // One stride is 1: for `out`, that between columns.
  struct Matrix {
    void* data;
    int64_t row_stride;
    int64_t column_stride;
  };
  // A block of `out` that one thread computes.
  struct Task {
    static constexpr int kMostRows = 1024;
    static constexpr int kMostColumns = 528;
    int64_t row;
    int64_t column;
    int rows;
    int columns;
  };

  // Of `a` and `b`; and of `out`, unless it is `wide`, which is fp32.
  Number type;
  bool wide;
  bool adds;
  float factor;
  int64_t depth;
  Matrix a;
  Matrix b;
  Matrix out;
};

enum class Vectors : uint8_t { kBaseline, kAvx2, kAvx512 };

template <Vectors>
void RunRows(const Work& work, int64_t begin, int64_t end);
template <Vectors>
void RunMatmul(const Matmul& matmul, const Matmul::Task& task);

struct InstructionSet {
  std::string_view name;
  void (*run_rows)(const Work&, int64_t, int64_t);
  void (*run_matmul)(const Matmul&, const Matmul::Task&);
};

// Those that this processor has, the fastest first.
std::vector<InstructionSet> InstructionSets();

}  // namespace ballast::fused
