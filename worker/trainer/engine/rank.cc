#include "worker/trainer/engine/rank.h"

#include <algorithm>

#include "common/base/log.h"
#include "common/base/units.h"
#include "common/job/out_of_memory.h"
#include "common/job/records.h"
#include "common/job/run_length.h"
#include "common/job/schedule.h"
#include "common/job/spec.h"
#include "common/storage/fence.h"
#include "worker/trainer/base/activity.h"
#include "worker/trainer/engine/agreement.h"
#include "worker/trainer/engine/failure.h"
#include "worker/trainer/engine/loop.h"
#include "worker/trainer/engine/restore.h"
#include "worker/trainer/model/families/registry.h"

namespace ballast {
namespace {

// Collective. Where offload leaves too little of the host, a job goes without.
bool WantsSlots(const v1::RankCommand::Start& start, const v1::Sizing::Estimate& present,
                const Budget& budget, bool in_place, Collectives& ranks, AgentLink& agent) {
  const v1::Assignment& job = start.assignment();
  // On several nodes, some agent may have had no room.
  if (std::ranges::min(ranks.Exchange({start.snapshots() ? 1.0 : 0.0})).front() == 0) return false;
  const std::string why =
      WhyNoRoomForSnapshots(job.plan(), ranks.size(), present.host_bytes(), in_place, budget);
  if (why.empty() || job.has_snapshot()) return true;
  agent.Announce(v1::Event::WARNING, 0, NoSnapshots(why, job.spec().checkpoint()));
  return false;
}

// Collective. Null unless every rank has its slots.
std::unique_ptr<Snapshots> OpenSnapshots(const v1::JobSpec& spec, const Stepper& stepper,
                                         const Device& device, bool in_place, Collectives& ranks,
                                         AgentLink& agent) {
  auto snapshots = std::make_unique<Snapshots>(stepper.state(), device, in_place);
  const absl::Status status = ranks.Agree(snapshots->Open());
  if (status.ok()) {
    snapshots->MoveStateIn();
    return snapshots;
  }
  agent.Announce(v1::Event::WARNING, 0, NoSnapshots(status.message(), spec.checkpoint()));
  return nullptr;
}

absl::StatusOr<bool> Train(const v1::RankCommand::Start& start, Device& device, Collectives& ranks,
                           AgentLink& agent, const OpenTransformers& open_module) {
  v1::Assignment job = AgreeOnDevices(start.assignment(), device, ranks, agent);
  job.mutable_layout()->set_threads(AgreeOnThreads(start, device, ranks));
  at::set_num_threads(job.layout().threads());
  device.LimitMemory(job.spec());
  ASSIGN_OR_RETURN(const TokenFile train, TokenFile::Open(job.plan().train()));
  ASSIGN_OR_RETURN(const std::optional<Evaluator> evaluator, Evaluator::Open(job));
  ASSIGN_OR_RETURN(Model model, DescribeModel(job.spec().model(), job.plan().model()));
  ASSIGN_OR_RETURN(const WeightFiles files, OpenNeededFiles(job, model, ranks));
  const Workload work{model, job.spec(), job.plan(), device.compute_capability()};
  const Budget budget = AgreeOnBudget(job.spec(), device, ranks);
  v1::RankReport report;
  *report.mutable_sizing() = AgreeOnSizing(work, job.layout(), budget, device, ranks, agent);
  const v1::Layout layout = report.sizing().present().layout();
  if (!layout.offload().empty() || model.IsQuantized()) device.UseHostCores();
  // A slot that the agent is sending to another node must not change meanwhile.
  const bool in_place =
      !layout.offload().empty() &&
      std::ranges::max(ranks.Exchange({start.snapshots_copied() ? 1.0 : 0.0})).front() == 0;
  const bool has_slots =
      WantsSlots(start, report.sizing().present(), budget, in_place, ranks, agent);
  report.mutable_sizing()->set_snapshots(has_slots);
  agent.Announce(report);
  // The server must know the fallbacks before any rank can run out of memory.
  ranks.Barrier();

  const std::unique_ptr<TransformersModel> module =
      model.module ? open_module(model, job.spec(), job.plan().model()) : nullptr;
  Stepper stepper(model, module.get(), job.spec(), layout, ranks, device);
  const std::unique_ptr<Snapshots> snapshots =
      has_slots ? OpenSnapshots(job.spec(), stepper, device, in_place, ranks, agent) : nullptr;
  ASSIGN_OR_RETURN(
      const v1::Snapshot first,
      LoadStartingState(job, model, {model, files, module.get(), job.spec().training().seed()},
                        stepper, snapshots.get(), ranks));
  const v1::TrainState& state = first.state();
  const int64_t total_steps = TotalSteps(job.spec(), train.rows(), state);
  RETURN_IF_ERROR(CheckSchedule(job.spec().optimizer(), total_steps + state.skipped_steps()));

  Saver saver(job, stepper.state(), snapshots.get(), ranks, agent);
  if (!IsRestoring(job)) RETURN_IF_ERROR(CheckWeights(job, model, stepper, ranks, agent));
  if (module && layout.rows().empty()) {
    // The server keeps the layout, so later attempts are spared the proof.
    ASSIGN_OR_RETURN(const std::string rows, stepper.Prove());
    v1::Sizing& sizing = *report.mutable_sizing();
    sizing.mutable_present()->mutable_layout()->set_rows(rows);
    for (v1::Sizing::Estimate& each : *sizing.mutable_fallbacks())
      each.mutable_layout()->set_rows(rows);
    agent.Announce(report);
    agent.Announce(v1::Event::PREPARED, state.step(),
                   absl::StrCat("On a sample, the losses equal those of the plain model, and no "
                                "token sees a later one or another row. Rows are ",
                                rows, "."));
  }
  // Attempt 1 has a checkpoint only from checkpoint.resume_from, which proves nothing.
  if (!IsRestoring(job) || job.attempt() == 1) {
    RETURN_IF_ERROR(saver.Prove(job.plan().checkpoint_bytes(), total_steps));
  }
  // Nothing is announced until every rank has verified its files.
  ranks.Barrier();
  Loop loop{.assignment = job,
            .train = train,
            .evaluator = evaluator,
            .device = device,
            .ranks = ranks,
            .stepper = stepper,
            .saver = saver,
            .agent = agent,
            .now = first,
            .room = {}};
  // A node's own memory is its agent's to watch.
  if (layout.has_crowded() && layout.crowded().node().empty()) {
    loop.room.emplace(RoomToGoBack(work, layout.crowded(), budget), job.attempt());
  }
  RETURN_IF_ERROR(loop.ReportBaseline());
  *report.mutable_started()->mutable_state() = state;
  *report.mutable_started()->mutable_time() = ToProto(absl::Now());
  report.mutable_started()->set_snapshots(snapshots != nullptr);
  agent.Announce(report);
  Log("Training from step ", state.step(), " to ", total_steps, " in ",
      job.spec().training().precision(), ", with micro-batch ", layout.micro_batch_size(), ", ",
      layout.sharding(), " sharding and offload ", OffloadOf(layout), ".");
  return loop.Run();
}

// The process ends with _exit while these live on. Taking a process group apart
// can wait for peers that are dead, and would tell the living before our report is out.
struct Connections {
  std::optional<Device> device;
  std::optional<Collectives> ranks;
};

absl::StatusOr<bool> Join(AgentLink& agent, Connections& open,
                          const OpenTransformers& open_module) {
  RETURN_IF_ERROR(ShareActivity());
  ASSIGN_OR_RETURN(const v1::RankCommand::Start start, agent.AwaitStart());
  const v1::Assignment& job = start.assignment();
  Log("Rank ", start.rank(), " of ", job.spec().resources().ranks(), " on ", start.device(), ": ",
      job.job_id(), ", attempt ", job.attempt(), ".");
  // The others cannot save without it.
  if (start.rank() == 0) {
    WatchFence(job.folder(), [] {
      Log("The server has given this attempt up.");
      _exit(1);
    });
  }
  ASSIGN_OR_RETURN(const Device opened, Device::Open(start));
  Device& device = open.device.emplace(opened);
  return Train(start, device, open.ranks.emplace(start, device.get()), agent, open_module);
}

}  // namespace

void RunRank(const OpenTransformers& open_module) {
  AgentLink agent;
  Connections open;
  v1::RankReport report;
  const auto fail = [&](std::string_view message, bool lost_peer = false) {
    const bool memory = SaysOutOfMemory(message);
    *report.mutable_failure() =
        FailureOf(Failure(memory ? v1::Attempt::OUT_OF_MEMORY : v1::Attempt::CRASH, message));
    report.mutable_failure()->set_lost_peer(lost_peer && !memory);
  };
  try {
    const absl::StatusOr<bool> finished = Join(agent, open, open_module);
    if (finished.ok()) {
      report.set_finished(*finished);
    } else {
      *report.mutable_failure() = FailureOf(finished.status());
    }
  } catch (const c10::OutOfMemoryError& error) {
    v1::RankFailure& failure = *report.mutable_failure() =
        FailureOf(Failure(v1::Attempt::OUT_OF_MEMORY, error.what_without_backtrace()));
    if (open.device) {
      agent.ReportPeak(open.device->PeakTensorBytes());
      if (const auto refused = open.device->RefusedAllocation())
        *failure.mutable_memory() = *refused;
    }
  } catch (const std::bad_alloc&) {
    fail("the system is out of memory");
  } catch (const PeerLost& error) {
    fail(error.what(), /*lost_peer=*/true);
  } catch (const c10::Error& error) {
    Log(error.what());
    fail(error.what_without_backtrace());
  } catch (const std::exception& error) {
    fail(error.what());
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
