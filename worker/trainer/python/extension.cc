// ballast_engine: the trainer as a Python extension, which ballast-transformers loads. The engine
// calls the model through worker/transformers, and the model calls back as a pass goes on.
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <nlohmann/json.hpp>

#include "common/base/proto_json.h"
#include "worker/trainer/checkpoint/export.h"
#include "worker/trainer/engine/rank.h"
#include "worker/trainer/kernels/choices.h"
#include "worker/trainer/warm_parent.h"

namespace ballast {
namespace {

namespace py = pybind11;

// What the engine threw when Python called it. Autograd would lose its type on the way back.
std::exception_ptr& Thrown() {
  static std::exception_ptr thrown;
  return thrown;
}

// The engine runs without the GIL, which a collective's thread may need to free a tensor.
template <typename Function>
auto CallEngine(const Function& function) {
  try {
    const py::gil_scoped_release release;
    return function();
  } catch (...) {
    if (!Thrown()) Thrown() = std::current_exception();
    throw;
  }
}

template <typename Function>
auto CallPython(const Function& function) {
  const py::gil_scoped_acquire acquire;
  try {
    return function();
  } catch (py::error_already_set& error) {
    if (Thrown()) std::rethrow_exception(Thrown());
    const bool memory = error.matches(py::module_::import("torch").attr("OutOfMemoryError"));
    const std::string message = py::str(error.value());
    const std::string type = py::str(error.type().attr("__name__"));
    error.restore();
    PyErr_Print();
    if (memory) C10_THROW_ERROR(OutOfMemoryError, message);
    throw std::runtime_error(absl::StrCat(type, ": ", AsUtf8(message.substr(0, 1000))));
  }
}

// ballast_transformers.engine.Engine describes it.
struct Engine {
  std::vector<Weight*> weights;
  const Kernels& kernels;
  // During a pass.
  UnitHooks* hooks = nullptr;
};

// Its objects are never freed: the process ends first, and without the GIL.
class TransformersNetwork final : public Network {
 public:
  TransformersNetwork(py::handle model, Engine engine, const v1::Layout& layout, at::Device device)
      : engine_(std::move(engine)),
        network_(model
                     .attr("make_network")(py::cast(&engine_, py::return_value_policy::reference),
                                           device.str(), layout.rows())
                     .release()) {}

  void Forward(const MicroBatch& batch, const PassSettings& settings, UnitHooks& hooks) override {
    engine_.hooks = &hooks;
    CallPython([&] {
      network_.attr("forward")(
          std::tuple(batch.ids, batch.positions, batch.places, batch.targets, batch.rows.lengths),
          std::tuple(settings.type, settings.drops, settings.loss_factor, settings.recomputes,
                     settings.mlp_chunk));
    });
  }

  void Backward(const Routing& routing, UnitHooks& /*hooks*/) override {
    CallPython([&] { network_.attr("backward")(routing.counts, routing.targets); });
  }

  void CountRoutes(std::vector<double>& counts) override {
    const auto more =
        CallPython([&] { return network_.attr("count_routes")().cast<std::vector<double>>(); });
    for (size_t i = 0; i < counts.size(); ++i) counts[i] += more.at(i);
  }

  absl::StatusOr<std::string> Prove(const Rehearsal& rehearse, const Vote& all_agree) override {
    using Call = std::function<void()>;
    const auto with_hooks = [&](const Call& call) -> std::function<void(UnitHooks&)> {
      if (!call) return {};
      return [&](UnitHooks& hooks) {
        engine_.hooks = &hooks;
        CallPython(call);
      };
    };
    const auto [rows, fault] = CallPython([&] {
      const py::cpp_function run([&](const Call& forward, const Call& backward) {
        CallEngine([&] { rehearse(with_hooks(forward), with_hooks(backward)); });
      });
      const py::cpp_function vote(
          [&](bool mine) { return CallEngine([&] { return all_agree(mine); }); });
      return network_.attr("prove")(run, vote).cast<std::pair<std::string, std::string>>();
    });
    // The proof takes an exception for the model's fault.
    if (Thrown()) std::rethrow_exception(Thrown());
    if (!fault.empty()) return Invalid(fault);
    return rows;
  }

 private:
  Engine engine_;
  py::handle network_;
};

class PythonModel final : public TransformersModel {
 public:
  PythonModel(py::handle open, const Model& model, const v1::JobSpec& spec,
              const v1::ModelSource& source)
      : model_(model) {
    nlohmann::json parameters;
    for (const Parameter& each : model.parameters) {
      parameters.push_back({{"name", each.name},
                            {"shape", each.shape},
                            {"unit", each.unit},
                            {"shared", each.shared},
                            {"trainable", each.trainable},
                            {"adapts", each.adapts},
                            {"scale", each.scale}});
    }
    const Lora lora = model.lora.value_or(Lora());
    python_ = CallPython([&] {
      return open(ToJson(spec), ToJson(source), parameters.dump(), lora.dropout, lora.tokens)
          .release();
    });
  }

  at::Tensor InitialValue(const Parameter& parameter) override {
    return CallPython(
        [&] { return python_.attr("initial_value")(parameter.name).cast<at::Tensor>(); });
  }

  std::unique_ptr<Network> MakeNetwork(const Weights& weights, const v1::Layout& layout,
                                       const Device& device, const Kernels& kernels) override {
    Engine engine{.weights = {}, .kernels = kernels};
    for (const Parameter& each : model_.parameters) engine.weights.push_back(weights.at(each.name));
    return CallPython([&] {
      return std::make_unique<TransformersNetwork>(python_, std::move(engine), layout,
                                                   device.get());
    });
  }

  absl::Status Export(const Path& folder, const std::vector<std::string>& names,
                      const Reader& read) override {
    absl::Status status;
    CallPython([&] {
      python_.attr("export")(
          folder.native(), names,
          py::cpp_function([&](const std::string& name) -> std::optional<at::Tensor> {
            const absl::StatusOr<at::Tensor> tensor = CallEngine([&] { return read(name); });
            status = tensor.status();
            return tensor.ok() ? std::optional(*tensor) : std::nullopt;
          }));
    });
    return status;
  }

 private:
  const Model& model_;
  py::handle python_;
};

OpenTransformers Opener(py::handle open) {
  return [open](const Model& model, const v1::JobSpec& spec, const v1::ModelSource& source) {
    return std::make_unique<PythonModel>(open, model, spec, source);
  };
}

void ServeRanks(const py::object& open) {
  PyOS_BeforeFork();
  const bool is_rank = ForkRanks();
  is_rank ? PyOS_AfterFork_Child() : PyOS_AfterFork_Parent();
  const py::gil_scoped_release release;
  if (is_rank) RunRank(Opener(open));
}

void DefineEngine(const py::module_& module) {
  py::class_<Engine>(module, "Engine")
      .def("forward_to", [](Engine& e, int unit) { CallEngine([&] { e.hooks->ForwardTo(unit); }); })
      .def("backward_to",
           [](Engine& e, int unit) { CallEngine([&] { e.hooks->BackwardTo(unit); }); })
      .def("seed_dropout",
           [](Engine& e, int unit, int64_t part) { e.hooks->SeedDropout(unit, part); })
      .def("keep_input",
           [](Engine& e, int unit, const at::Tensor& input) {
             CallEngine([&] { e.hooks->KeepInput(unit, input); });
           })
      .def("take_input",
           [](Engine& e, int unit) { return CallEngine([&] { return e.hooks->TakeInput(unit); }); })
      .def("note_output",
           [](Engine& e, int unit, const at::Tensor& output) {
             CallEngine([&] { e.hooks->NoteOutput(unit, output); });
           })
      .def("note_logits",
           [](Engine& e, const at::Tensor& logits) {
             CallEngine([&] { e.hooks->NoteLogits(logits); });
           })
      .def("value", [](Engine& e, size_t index) { return e.weights.at(index)->Values(e.kernels); })
      .def("gradient",
           [](Engine& e, size_t index) {
             Weight& weight = *e.weights.at(index);
             return std::pair(weight.gradient, weight.NoteWrite());
           })
      .def("multiply",
           [](Engine& e, const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
              bool adds) { CallEngine([&] { e.kernels.Multiply(out, a, b, {.adds = adds}); }); })
      .def("cross_entropy",
           [](Engine& e, const at::Tensor& logits, const at::Tensor& targets,
              std::optional<double> factor) {
             return CallEngine([&] { return e.kernels.CrossEntropy(logits, targets, factor); });
           })
      .def("head_chunk", [](Engine& e, int64_t vocabulary, bool trained) {
        return HeadChunk(e.kernels.device().is_cpu(), vocabulary, trained);
      });
}

}  // namespace
}  // namespace ballast

PYBIND11_MODULE(ballast_engine, module) {
  ballast::DefineEngine(module);
  module.def("serve_ranks", &ballast::ServeRanks);
  module.def("export", [](const std::vector<std::string>& words, const pybind11::object& open) {
    const pybind11::gil_scoped_release release;
    return ballast::RunExport(words, ballast::Opener(open));
  });
}
