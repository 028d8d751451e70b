// The memory that each fused kernel is given. A dry run cannot watch the body to find out; the
// other runs hold the body to what is said here.
#include <cxxabi.h>

#include <typeinfo>

#include "tests/simulator/kernels/fused_lanes.h"
#include "tests/simulator/kernels/lanes.h"

namespace ballast::simulator {
namespace {

class Footprint {
 public:
  Footprint(fused::Number type, int64_t rows)
      : size_(type == fused::Number::kFloat ? 4 : 2), rows_(rows) {}

  const std::vector<Use>& uses() const { return uses_; }
  double bytes() const { return bytes_; }

  void Add(const fused::RmsNorm& k) {
    const int64_t all = rows_ * k.width * size_;
    k.residual != nullptr ? Changes(k.x, all) : Reads(k.x, all);
    Reads(k.residual, all);
    Reads(k.weight, k.width * size_);
    Writes(k.out, all);
  }

  void Add(const fused::RmsNormBackward& k) {
    const int64_t all = k.tokens * k.width * size_;
    Changes(k.gradient, all);
    for (const void* each : {k.x, k.residual}) Reads(each, all);
    Reads(k.weight, k.width * size_);
    Writes(k.out, all);
    Writes(k.weight_gradient_parts, rows_ * k.width * 4);
  }

  void Add(const fused::Rotate& k) {
    const int64_t width = 2 * k.heads * k.pairs;
    uses_.push_back({k.x, static_cast<size_t>((((rows_ - 1) * k.stride) + width) * size_), true});
    bytes_ += static_cast<double>(2 * rows_ * width * size_);
    for (const float* each : {k.cos, k.sin}) Reads(each, rows_ * k.pairs * 4);
  }

  void Add(const fused::SwiGlu& k) {
    Reads(k.joined, 2 * rows_ * k.width * size_);
    Writes(k.out, rows_ * k.width * size_);
  }

  void Add(const fused::SwiGluBackward& k) {
    Changes(k.joined, 2 * rows_ * k.width * size_);
    Changes(k.gradient, rows_ * k.width * size_);
  }

  void Add(const fused::CrossEntropy& k) {
    const int64_t all = rows_ * k.width * size_;
    k.differentiates ? Changes(k.logits, all) : Reads(k.logits, all);
    Reads(k.targets, rows_ * 8);
    Writes(k.losses, rows_ * 4);
  }

  void Add(const fused::BlockSquares& k) {
    Reads(k.values, rows_ * fused::kBlockValues * 4);
    Writes(k.sums, rows_ * 4);
  }

  void Add(const fused::AdamW& k) {
    const int64_t values = rows_ * fused::kBlockValues;
    Changes(k.weights, values * 4);
    Reads(k.gradient, values * 4);
    Writes(k.copy, values * size_);
    for (const fused::Moment& moment : {k.first, k.second}) {
      Changes(moment.values, values * 4);
      if (moment.values != nullptr) continue;
      Changes(moment.codes, values);
      Changes(moment.scales, rows_ * 4);
      Reads(moment.book, 256 * 4);
      Reads(moment.borders, 255 * 4);
    }
  }

  void Add(const fused::Dequantize& k) {
    Reads(k.groups, rows_ * k.group_bytes);
    Reads(k.levels, int64_t{nf4::kLevels} * 4);
    Reads(k.book, int64_t{nf4::kScaleCodes} * 4);
    Writes(k.out, rows_ * nf4::kGroupValues * size_);
  }

 private:
  void Note(const void* begin, int64_t bytes, bool writes, int times) {
    if (begin == nullptr) return;
    uses_.push_back({begin, static_cast<size_t>(bytes), writes});
    bytes_ += static_cast<double>(times * bytes);
  }
  void Reads(const void* begin, int64_t bytes) { Note(begin, bytes, false, 1); }
  void Writes(const void* begin, int64_t bytes) { Note(begin, bytes, true, 1); }
  void Changes(const void* begin, int64_t bytes) { Note(begin, bytes, true, 2); }

  int64_t size_;
  int64_t rows_;
  std::vector<Use> uses_;
  double bytes_ = 0;
};

template <typename Kernel>
void AddFused() {
  const std::string type = abi::__cxa_demangle(typeid(Kernel).name(), nullptr, nullptr, nullptr);
  AddKernelBody(type + ">(", [name = type.substr(type.find("fused"))](const Launch& launch) {
    const Kernel& kernel = *static_cast<const Kernel*>(launch.arguments[0]);
    Footprint footprint(kernel.type, launch.grid.x);
    footprint.Add(kernel);
    RunKernel({name, Kernel::kLanes, LaneOf<false>(kernel), LaneOf<true>(kernel)}, launch,
              footprint.uses(), footprint.bytes());
  });
}

template <typename... Kernels>
void AddEach(const std::variant<Kernels...>* /*work*/) {
  (AddFused<Kernels>(), ...);
}

[[gnu::constructor]] void AddAll() { AddEach(static_cast<const fused::Work*>(nullptr)); }

}  // namespace
}  // namespace ballast::simulator
