#include "worker/trainer/model/initial_weights.h"

#include <cmath>

#include "common/storage/checksum.h"
#include "worker/trainer/format/scalar_type.h"
#include "worker/trainer/kernels/nf4_quantizer.h"

namespace ballast {
namespace {

// Flat; undefined if there is none.
absl::StatusOr<at::Tensor> ReadWhole(const WeightFiles::Location& location) {
  if (location.file == nullptr) return at::Tensor();
  at::Tensor all = at::empty({Elements(location.entry->shape)}, ToScalarType(location.entry->type));
  RETURN_IF_ERROR(location.file->Read(*location.entry, 0, all.numel(), all.data_ptr()));
  return all;
}

}  // namespace

absl::StatusOr<at::Tensor> InitialWeights::Chunk(const Parameter& parameter, int64_t chunk) const {
  const int64_t begin = chunk * kChunkElements;
  const int64_t count = std::min(kChunkElements, parameter.elements() - begin);
  if (const WeightFiles::Location* location = files_.Find(parameter.name)) {
    at::Tensor values = at::empty({count}, ToScalarType(location->entry->type));
    RETURN_IF_ERROR(location->file->Read(*location->entry, begin, count, values.data_ptr()));
    return values;
  }

  if (module_ != nullptr && !parameter.is_adapter()) {
    return module_->InitialValue(parameter).view(-1).narrow(0, begin, count);
  }

  using Role = Parameter::Role;
  if (parameter.role == Role::kMagnitude) {
    const Parameter* untied = model_.Find(parameter.adapts);
    const Parameter& base = untied != nullptr ? *untied : model_.embedding();
    const at::Tensor weight = at::empty(base.shape);
    RETURN_IF_ERROR(Fill(base, 0, weight.view(-1)));
    return weight.norm(2, base.transposed ? 0 : 1).narrow(0, begin, count);
  }
  if (parameter.role == Role::kNorm || parameter.role == Role::kBias ||
      parameter.role == Role::kLoraB || parameter.role == Role::kEmbeddingA) {
    return at::full({count}, parameter.init_value, at::kFloat);
  }
  if (parameter.role == Role::kTokenRows) {
    const Parameter* head = parameter.unit > 0 ? model_.Find(model_.head_weight()) : nullptr;
    const at::Tensor rows = at::empty(parameter.shape);
    const Lora lora = model_.lora.value_or(Lora());
    for (int64_t row = 0; const int64_t token : lora.tokens) {
      RETURN_IF_ERROR(
          Fill(head != nullptr ? *head : model_.embedding(), token * rows.size(1), rows[row++]));
    }
    return rows.flatten().narrow(0, begin, count);
  }
  const at::Generator generator =
      at::detail::createCPUGenerator(StableHash(absl::StrCat(parameter.name, "/", chunk), seed_));
  if (parameter.role == Role::kLoraA) {
    const double bound = 1 / std::sqrt(parameter.shape.back());  // PEFT's choice.
    return at::empty({count}).uniform_(-bound, bound, generator);
  }
  const double deviation = parameter.role == Role::kEmbeddingB ? 1 : parameter.init_deviation;
  return at::empty({count}).normal_(0, deviation, generator);
}

absl::StatusOr<at::Tensor> InitialWeights::Groups(const Parameter& parameter) const {
  if (const WeightFiles::Nf4Location* stored = files_.FindNf4(parameter.name)) {
    Nf4Parts parts;
    ASSIGN_OR_RETURN(const at::Tensor codes, ReadWhole(stored->codes));
    parts.codes = codes.view(at::kByte);
    ASSIGN_OR_RETURN(parts.scales, ReadWhole(stored->scales));
    ASSIGN_OR_RETURN(parts.nested_scales, ReadWhole(stored->nested_scales));
    parts.offset = stored->offset;
    return Nf4Groups(parts);
  }
  const at::Tensor values = at::empty(parameter.shape, ToScalarType(parameter.type));
  RETURN_IF_ERROR(FillUnquantized(parameter, 0, values.view(-1)));
  return Nf4Groups(QuantizeNf4((parameter.transposed ? values.t() : values).flatten()));
}

absl::Status InitialWeights::Fill(const Parameter& parameter, int64_t begin,
                                  const at::Tensor& out) const {
  if (!parameter.quantized() && files_.FindNf4(parameter.name) == nullptr) {
    return FillUnquantized(parameter, begin, out);
  }
  ASSIGN_OR_RETURN(const at::Tensor groups, Groups(parameter));
  const Weight weight{.value = groups,
                      .gradient = {},
                      .parameter = &parameter,
                      .type = parameter.quantized() ? at::kFloat : ToScalarType(parameter.type)};
  out.copy_(
      weight.Values(*ChooseKernels("fused", at::kCPU)).flatten().narrow(0, begin, out.numel()));
  return absl::OkStatus();
}

absl::Status InitialWeights::FillUnquantized(const Parameter& parameter, int64_t begin,
                                             const at::Tensor& out) const {
  for (int64_t done = 0; done < out.numel();) {
    ASSIGN_OR_RETURN(const at::Tensor chunk, Chunk(parameter, (begin + done) / kChunkElements));
    const int64_t skip = (begin + done) % kChunkElements;
    const int64_t count = std::min(chunk.numel() - skip, out.numel() - done);
    // Through the stored type, so that an export sees the values that the ranks had.
    out.narrow(0, done, count).copy_(chunk.narrow(0, skip, count).to(ToScalarType(parameter.type)));
    done += count;
  }
  return absl::OkStatus();
}

}  // namespace ballast
