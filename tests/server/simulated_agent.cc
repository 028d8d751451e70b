#include "tests/server/simulated_agent.h"

#include "common/checkpoint/manifest.h"
#include "common/rpc/rpc.h"
#include "common/storage/fence.h"
#include "common/storage/job_folder.h"
#include "common/storage/journal.h"
#include "tests/support.h"

namespace ballast {

int SimulatedWorld::NewestState(const std::string& job, int attempt) {
  int newest = 0;
  for (const auto& [number, step] : saved_steps[job]) {
    if (number < attempt && number > last_diverged_attempt[job]) newest = std::max(newest, step);
  }
  return newest;
}

SimulatedAgent::SimulatedAgent(v1::Node node, SimulatedWorld& world) : world_(world) {
  hello_.set_protocol_version(kAgentProtocolVersion);
  hello_.set_incarnation(absl::StrCat(world.random()));
  *hello_.mutable_node() = std::move(node);
}

SimulatedAgent::~SimulatedAgent() {
  for (auto& [key, running] : tasks_) Kill(running);
}

std::vector<v1::Task> SimulatedAgent::LiveAttempts() const {
  std::vector<v1::Task> live;
  for (const auto& [key, running] : tasks_) {
    if (running.task.has_train() && !running.ended) live.push_back(running.task);
  }
  return live;
}

void SimulatedAgent::Hear(const v1::ServerMessage& message) {
  std::erase_if(unacknowledged_,
                [&](const auto& each) { return each.sequence() <= message.acknowledged(); });
  hello_.set_acknowledged(std::max(hello_.acknowledged(), message.acknowledged()));
  if (!message.has_orders()) return;
  orders_ = message.orders();
  std::set<std::pair<std::string, int>> wanted;
  std::set<std::string> jobs(orders_.keep_snapshots().begin(), orders_.keep_snapshots().end());
  for (const v1::Task& task : orders_.tasks()) {
    wanted.emplace(task.job_id(), task.number());
    jobs.insert(task.job_id());
  }
  for (auto& [key, running] : tasks_) {
    if (!wanted.contains(key)) Kill(running);
  }
  std::erase_if(tasks_, [&](const auto& entry) { return !wanted.contains(entry.first); });
  std::erase_if(snapshots_, [&](const auto& entry) { return !jobs.contains(entry.first); });
  for (const v1::Task& task : orders_.tasks()) {
    if (!tasks_.contains({task.job_id(), task.number()})) Start(task);
    tasks_[{task.job_id(), task.number()}].task = task;
  }
}

void SimulatedAgent::Start(const v1::Task& task) {
  EXPECT_TRUE(world_.started_tasks.emplace(task.job_id(), task.number(), task.first_rank()).second)
      << "a task ran twice";
  Running& running = tasks_[{task.job_id(), task.number()}];
  running.task = task;
  const v1::Assignment& job = task.train();
  if (task.has_train()) world_.groups[job.folder()].ranks_alive += task.devices_size();
  if (task.has_train() && !job.has_snapshot()) snapshots_.erase(task.job_id());
  if (world_.storage_away) return End(running, "", "storage_unseen: 'it is away'");
  std::filesystem::create_directories(task.has_train() ? job.folder() : task.job_folder());
  const v1::Snapshot& wanted =
      task.has_train() ? job.snapshot() : task.rescue().assignment().snapshot();
  if (wanted.has_state() && snapshots_[task.job_id()].DebugString() != wanted.DebugString()) {
    EXPECT_TRUE(world_.restored) << "a snapshot is gone";
    snapshots_.erase(task.job_id());
    return End(running, "exit_code: 1");
  }
  if (!task.has_train()) return;
  if (IsFenced(LocalStore(), job.folder()).value_or(false)) return End(running, "exit_code: 1");
  running.state = job.snapshot().state();
  if (!job.has_snapshot() && !job.checkpoint().empty()) {
    const absl::StatusOr<v1::Manifest> manifest = ReadManifest(job.checkpoint());
    // An older database may repeat an order that later work has overtaken.
    if (world_.restored && absl::IsUnavailable(manifest.status())) {
      return End(running, "exit_code: 1 failure { cause: STORAGE storage_away: true }");
    }
    ASSERT_EQ(ErrorOf(manifest), "") << "a checkpoint is gone";
    running.state = manifest->state();
  }
  EXPECT_GE(running.state.step(), world_.NewestState(task.job_id(), job.attempt()))
      << job.folder() << " does not start from the newest complete state";
  if (task.order() != v1::Task::RUN) {
    End(running, "");
    return;
  }
  EXPECT_EQ(task.rendezvous_port(), task.first_rank() == 0 ? 0 : 1);
  Tell(running, Proto<v1::Report>("launched { rendezvous_port: 1 }"));
  if (task.first_rank() > 0) return;
  Tell(running, Proto<v1::RankReport>(R"(sizing {
    present { layout { micro_batch_size: 2 } bytes: 9 } fallbacks { layout { micro_batch_size: 1 } bytes: 1 }
    snapshots: true })"));
  v1::RankReport said;
  *said.mutable_started()->mutable_state() = running.state;
  Tell(running, said);
}

void SimulatedAgent::Work(bool faults) {
  if (orders_.has_awaited_storage() && !world_.storage_away && unacknowledged_.empty()) {
    Tell({}, Proto<v1::Report>("storage_seen: true"));
  }
  for (auto& [key, running] : tasks_) {
    if (running.ended) continue;
    if (running.task.order() == v1::Task::KILL) {
      End(running, "signal: 9 killed_by_agent: true");
    } else if (running.task.has_train()) {
      Train(running, faults);
    } else if (!world_.storage_away) {
      const v1::Rescue& rescue = running.task.rescue();
      if (running.task.has_rescue() && rescue.first_rank() == 0) {
        Save(running, rescue.folder(), rescue.assignment().snapshot().state());
      }
      if (running.task.has_prepare())
        Tell(running, Proto<v1::Report>("planning { plan { train { rows: 100 } } }"));
      End(running, "");
    }
  }
}

void SimulatedAgent::Train(Running& running, bool faults) {
  const v1::Assignment& job = running.task.train();
  SimulatedGroup& group = world_.groups[job.folder()];
  if (faults && world_.OneIn(15)) {
    constexpr std::array kEnds = {"signal: 9", "signal: 9", "signal: 9 killed_for_memory: true",
                                  "exit_code: 1 failure { cause: DIVERGED batch: 0 }"};
    const size_t end = world_.random() % kEnds.size();
    if (end == kEnds.size() - 1) {
      int& last = world_.last_diverged_attempt[job.job_id()];
      last = std::max(last, job.attempt());
    }
    End(running, kEnds[end]);
    return;
  }
  if (running.task.first_rank() == 0 && IsFenced(LocalStore(), job.folder()).value_or(false))
    return End(running, "exit_code: 1");
  if (running.task.first_rank() == 0 && group.ranks_alive == job.spec().resources().ranks())
    Lead(running, group, faults);
  if (group.snapshot.has_state()) snapshots_[job.job_id()] = group.snapshot;
  if (!group.exit.empty()) End(running, group.exit);
}

void SimulatedAgent::Lead(Running& running, SimulatedGroup& group, bool faults) {
  const v1::Assignment& job = running.task.train();
  v1::TrainState& state = running.state;
  const bool finished = state.step() == job.spec().training().steps();
  const bool stops = finished || running.task.order() == v1::Task::STOP;
  if (stops && world_.storage_away) return;
  bool yields = std::exchange(running.yields, running.task.yields()) < running.task.yields();
  if (yields && (world_.storage_away || (faults && world_.OneIn(4)))) {
    Tell(running, Proto<v1::RankReport>("save_failed { yield_called_off: true }"));
    yields = false;
  }
  if (stops || yields) {
    if (state.step() > job.checkpoint_step()) Save(running, job.folder(), state);
    group.exit = finished ? "finished: true" : "finished: false";
    return;
  }
  state.set_step(state.step() + 1);
  state.set_target_tokens(NextLineage(state.target_tokens(), job.attempt()));
  v1::RankReport said;
  *said.mutable_progress()->mutable_state() = state;
  v1::Step& row = *said.mutable_progress()->mutable_step();
  row.set_step(state.step());
  row.set_attempt(job.attempt());
  running.journal += JournalEntry(said);
  Tell(running, said);
  if (state.step() % 5 == 0 && !world_.storage_away) Save(running, job.folder(), state);
  if (job.layout().snapshots_off() || world_.OneIn(3)) return;
  group.snapshot.set_attempt(job.attempt());
  *group.snapshot.mutable_state() = state;
}

void SimulatedAgent::Save(Running& running, const std::string& folder,
                          const v1::TrainState& state) {
  const v1::Task& task = running.task;
  const v1::Assignment& job = task.has_train() ? task.train() : task.rescue().assignment();
  const Path checkpoint = CheckpointFolder(folder, state.step());
  if (!std::filesystem::create_directories(checkpoint)) return;
  v1::Snapshot snapshot;
  snapshot.set_attempt(job.attempt());
  *snapshot.mutable_state() = state;
  v1::Manifest manifest = DraftManifest(job, snapshot);
  manifest.add_files()->set_path("shard");
  // Without syncing, since no power is cut.
  std::ofstream(JournalFile(folder), std::ios::app) << std::exchange(running.journal, {});
  std::ofstream(checkpoint / "shard") << "";
  std::ofstream(checkpoint / kManifestName) << EncodeManifest(manifest);
  if (task.has_train()) world_.saved_steps[job.job_id()][job.attempt()] = state.step();
  v1::RankReport said;
  *said.mutable_saved() = DescribeCheckpoint(manifest, checkpoint);
  Tell(running, said);
}

void SimulatedAgent::Kill(Running& running) {
  if (std::exchange(running.ended, true) || !running.task.has_train()) return;
  world_.groups[running.task.train().folder()].ranks_alive -= running.task.devices_size();
}

void SimulatedAgent::End(Running& running, const std::string& exit, const std::string& why_not) {
  Kill(running);
  const bool started = why_not.empty() && (!exit.empty() || !running.task.has_train());
  auto report =
      Proto<v1::Report>(started ? absl::StrCat("ended { exits { ", exit, " } }")
                                : absl::StrCat("ended { never_started: true ", why_not, " }"));
  if (const auto held = snapshots_.find(running.task.job_id()); held != snapshots_.end()) {
    *report.mutable_ended()->add_snapshots() = held->second;
  }
  Tell(running, report);
}

void SimulatedAgent::Tell(const Running& running, v1::Report report) {
  report.set_sequence(++sequence_);
  report.set_job_id(running.task.job_id());
  report.set_task(running.task.number());
  unacknowledged_.push_back(std::move(report));
}

void SimulatedAgent::Tell(const Running& running, const v1::RankReport& said) {
  v1::Report report;
  *report.mutable_from_rank()->mutable_report() = said;
  Tell(running, std::move(report));
}

}  // namespace ballast
