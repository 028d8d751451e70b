#include "worker/trainer/engine/rank.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "common/log.h"
#include "common/proto_json.h"
#include "common/spec.h"
#include "common/units.h"
#include "worker/trainer/engine/failure.h"
#include "worker/trainer/engine/loop.h"
#include "worker/trainer/model/initial_weights.h"
#include "worker/trainer/optim/scaler.h"
#include "worker/trainer/optim/schedule.h"
#include "worker/trainer/plan/memory.h"

namespace ballast {
namespace {

v1::Layout AgreeOnLayout(const Model& model, const v1::Assignment& job, const Device& device,
                         Collectives& ranks) {
  if (job.layout().micro_batch_size() > 0) return job.layout();
  const auto mine =
      static_cast<double>(MemoryBudget(job.spec(), !device.get().is_cpu(), device.memory_bytes()));
  const double least = std::ranges::min(ranks.Exchange({mine})).front();
  return ChooseLayout(model, job.spec(), job.plan(), job.layout().device(),
                      static_cast<int64_t>(least));
}

// A checkpoint replaces the trainable weights, so a resumed job needs only the
// files of frozen ones.
absl::StatusOr<WeightFiles> OpenNeededFiles(const v1::Assignment& job, Model& model,
                                            const Collectives& ranks) {
  v1::ModelSource source = job.plan().model();
  if (!job.restore_from().empty()) {
    source.clear_adapter_files();
    if (!model.lora) source.clear_files();
  }
  RETURN_IF_ERROR(VerifyWeightFiles(source, ranks.rank(), ranks.size()));
  return WeightFiles::Open(source, model);
}

// Drops the saved values that would undo a change made on resuming.
v1::TrainState StateFor(const v1::Assignment& job, const v1::Manifest& saved) {
  v1::TrainState state = saved.state();
  if (saved.spec().training().precision() != job.spec().training().precision() ||
      saved.spec().loss_scale().initial() != job.spec().loss_scale().initial()) {
    state.clear_scaler();
  }
  if (saved.plan().validation().path() != job.plan().validation().path()) state.clear_best_losses();
  return state;
}

absl::StatusOr<v1::TrainState> Restore(const v1::Assignment& job, const Stepper& stepper,
                                       const Collectives& ranks) {
  const absl::StatusOr<CheckpointReader> checkpoint = CheckpointReader::Open(job.restore_from());
  absl::Status status = checkpoint.status();
  if (status.ok()) status = checkpoint->Verify(ranks.rank(), ranks.size());
  if (status.ok()) status = LoadState(*checkpoint, stepper.state());
  if (absl::IsDataLoss(status)) return Failure(v1::Attempt::STORAGE, status.message());
  RETURN_IF_ERROR(status);
  return StateFor(job, checkpoint->manifest());
}

absl::StatusOr<v1::TrainState> LoadWeights(const v1::Assignment& job, const Model& model,
                                           const WeightFiles& files, const Stepper& stepper,
                                           const Collectives& ranks) {
  const bool restoring = !job.restore_from().empty();
  const InitialWeights initial(model, files, job.spec().training().seed());
  for (const Bucket& bucket : stepper.buckets()) {
    if (restoring && bucket.layout().trainable) continue;
    for (const Piece& piece : bucket.pieces()) {
      RETURN_IF_ERROR(initial.Fill(model.parameters[piece.parameter], piece.begin,
                                   bucket.shard().narrow(0, piece.offset, piece.count)));
    }
  }
  return restoring ? Restore(job, stepper, ranks) : v1::TrainState();
}

absl::Status CheckWeights(const v1::Assignment& job, const Model& model, const Stepper& stepper,
                          Collectives& ranks, AgentLink& agent) {
  const auto name_them = [&](at::ScalarType type) {
    constexpr size_t kNamed = 5;
    std::vector<std::string> names;
    const std::vector<int> found = WeightsOutOfRange(model, stepper.buckets(), type, ranks);
    for (size_t i = 0; i < std::min(kNamed, found.size()); ++i) {
      names.push_back(model.parameters[found[i]].name);
    }
    if (found.size() > kNamed) names.push_back(absl::StrCat(found.size() - kNamed, " more"));
    return absl::StrJoin(names, ", ");
  };
  if (const std::string names = name_them(at::kFloat); !names.empty()) {
    return Invalid("The model holds NaN or infinity in ", names, ".");
  }
  if (job.spec().training().precision() != "fp16") return absl::OkStatus();
  if (const std::string names = name_them(at::kHalf); !names.empty()) {
    agent.Warn(0, absl::StrCat("Weights lie beyond fp16's range of 65504 in ", names,
                               ". Steps that they spoil are redone in a wider type; "
                               "training.precision: bf16 avoids that."));
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> Train(const v1::Assignment& job, const Device& device, Collectives& ranks,
                           AgentLink& agent) {
  ASSIGN_OR_RETURN(const TokenFile train, TokenFile::Open(job.plan().train()));
  std::optional<TokenFile> validation;
  if (job.plan().has_validation()) {
    ASSIGN_OR_RETURN(validation, TokenFile::Open(job.plan().validation()));
  }
  ASSIGN_OR_RETURN(Model model, DescribeModel(job.spec().model(), job.plan().model()));
  ASSIGN_OR_RETURN(const WeightFiles files, OpenNeededFiles(job, model, ranks));
  const v1::Layout layout = AgreeOnLayout(model, job, device, ranks);
  Stepper stepper(model, job.spec(), layout, ranks, device);
  ASSIGN_OR_RETURN(v1::TrainState state, LoadWeights(job, model, files, stepper, ranks));
  *state.mutable_scaler() = StartingScaler(job.spec(), state.scaler());
  const int64_t total_steps = TotalSteps(job.spec(), train.rows(), state);
  RETURN_IF_ERROR(CheckSchedule(job.spec().optimizer(), total_steps + state.skipped_steps()));

  Saver saver(job, stepper.state(), state.step(), ranks, agent);
  if (job.restore_from().empty()) {
    RETURN_IF_ERROR(CheckWeights(job, model, stepper, ranks, agent));
    RETURN_IF_ERROR(saver.Prove(CheckpointBytes(model, job.spec()), total_steps));
  }
  // Nothing is announced until every rank has verified its files.
  ranks.Exchange({0});
  v1::RankReport report;
  *report.mutable_started()->mutable_layout() = layout;
  *report.mutable_started()->mutable_state() = state;
  agent.Announce(report);
  Log("Training from step ", state.step(), " to ", total_steps, " in ",
      job.spec().training().precision(), ", with micro-batch ", layout.micro_batch_size(), " and ",
      layout.sharding(), " sharding.");

  return Loop{.assignment = job,
              .train = train,
              .validation = validation ? &*validation : nullptr,
              .device = device,
              .ranks = ranks,
              .stepper = stepper,
              .saver = saver,
              .agent = agent,
              .state = state}
      .Run();
}

// The process ends with _exit while these live on. Taking a process group apart
// can wait for peers that are dead, and would tell the living before our report is out.
struct Connections {
  std::optional<Device> device;
  std::optional<Collectives> ranks;
};

absl::StatusOr<bool> Join(AgentLink& agent, Connections& open) {
  ASSIGN_OR_RETURN(const v1::RankCommand::Start start, agent.AwaitStart());
  const v1::Assignment& job = start.assignment();
  Log("Rank ", start.rank(), " of ", job.spec().resources().ranks(), " on ", start.device(), ": ",
      job.job_id(), ", attempt ", job.attempt(), ".");
  ASSIGN_OR_RETURN(const Device opened, Device::Open(start));
  const Device& device = open.device.emplace(opened);
  return Train(job, device, open.ranks.emplace(start, device.get()), agent);
}

}  // namespace

void RunRank() {
  AgentLink agent;
  Connections open;
  v1::RankReport report;
  const auto fail = [&](v1::Attempt::Cause cause, std::string_view message) {
    report.mutable_failure()->set_cause(cause);
    report.mutable_failure()->set_message(AsUtf8(message));
  };
  try {
    const absl::StatusOr<bool> finished = Join(agent, open);
    if (finished.ok()) {
      report.set_finished(*finished);
    } else {
      fail(CauseOf(finished.status()), finished.status().message());
    }
  } catch (const c10::OutOfMemoryError& error) {
    fail(v1::Attempt::OUT_OF_MEMORY, error.what_without_backtrace());
    if (open.device) agent.ReportPeak(open.device->PeakTensorBytes());
  } catch (const std::bad_alloc&) {
    fail(v1::Attempt::OUT_OF_MEMORY, "the system has no more to give");
  } catch (const PeerLost& error) {
    fail(v1::Attempt::CRASH, error.what());
    report.mutable_failure()->set_lost_peer(true);
  } catch (const c10::Error& error) {
    Log(error.what());
    fail(v1::Attempt::CRASH, error.what_without_backtrace());
  } catch (const std::exception& error) {
    fail(v1::Attempt::CRASH, error.what());
  }
  if (report.has_failure()) {
    Log(report.failure().lost_peer() ? "Lost another rank: " : "Failed: ",
        report.failure().message());
  }
  agent.Send(report);
  if (report.has_failure()) _exit(1);
  agent.AwaitClose();
  _exit(0);
}

}  // namespace ballast
