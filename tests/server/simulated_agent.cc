#include "tests/server/simulated_agent.h"

#include "common/checkpoint/manifest.h"
#include "common/checkpoint/snapshot_slot.h"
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
  // Stands for the port, which a new agent does not listen on.
  hello_.mutable_node()->set_peer_port(static_cast<int32_t>(world.random() % 1'000'000));
  world.agents[hello_.node().name()] = this;
}

SimulatedAgent::~SimulatedAgent() {
  for (auto& [key, running] : tasks_) Kill(running);
  world_.agents.erase(hello_.node().name());
}

std::vector<v1::Task> SimulatedAgent::LiveAttempts() const {
  std::vector<v1::Task> live;
  for (const auto& [key, running] : tasks_) {
    if (running.launched && !running.ended) live.push_back(running.task);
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
  std::erase_if(copies_, [&](const auto& entry) { return !jobs.contains(entry.first); });
  for (const v1::Task& task : orders_.tasks()) {
    if (!tasks_.contains({task.job_id(), task.number()})) Start(task);
    Running& running = tasks_[{task.job_id(), task.number()}];
    running.task = task;
    if (task.has_train() && !running.ended && !running.launched) Launch(running);
  }
}

void SimulatedAgent::Start(const v1::Task& task) {
  EXPECT_TRUE(world_.started_tasks.emplace(task.job_id(), task.number(), task.first_rank()).second)
      << "a task ran twice";
  Running& running = tasks_[{task.job_id(), task.number()}];
  running.task = task;
  const v1::Assignment& job = task.train();
  const bool scattered = task.snapshot_shards() > 0;
  if (task.has_train() && (scattered || !job.has_snapshot())) {
    Copies kept;
    for (const v1::HeldSnapshot& held : Holdings(task.job_id())) {
      if (scattered && IsSameSnapshot(held.snapshot(), job.snapshot())) kept.held.push_back(held);
    }
    snapshots_.erase(task.job_id());
    copies_[task.job_id()] = kept;
  }
  copies_[task.job_id()].relayed.clear();
  if (world_.storage_away) {
    return End(running, "",
               task.staged() ? "job_folder_unseen: 'it is away'" : "storage_unseen: 'it is away'");
  }
  std::filesystem::create_directories(task.has_train() ? job.folder() : task.job_folder());
  const v1::Snapshot& wanted =
      task.has_train() ? job.snapshot() : task.rescue().assignment().snapshot();
  if (scattered && !Fetch(task, wanted)) {
    return End(running, "",
               "snapshot_unreachable: true exits { exit_code: 1 failure { cause: NODE_LOST } }");
  }
  const auto is_wanted = [&](const v1::HeldSnapshot& held) {
    return IsSameSnapshot(held.snapshot(), wanted);
  };
  if (wanted.has_state() && !scattered &&
      std::ranges::none_of(snapshots_[task.job_id()], is_wanted)) {
    EXPECT_TRUE(world_.restored) << "a snapshot is gone";
    snapshots_.erase(task.job_id());
    return End(running, "exit_code: 1");
  }
  if (task.has_train()) std::erase_if(snapshots_[task.job_id()], std::not_fn(is_wanted));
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
  if (task.wait()) Tell(running, Proto<v1::Report>("ready: true"));
}

void SimulatedAgent::Launch(Running& running) {
  const v1::Task& task = running.task;
  if (task.order() != v1::Task::RUN) return End(running, "");
  if (task.wait()) return;
  running.launched = true;
  world_.groups[task.train().folder()].ranks_alive += task.devices_size();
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

std::vector<v1::HeldSnapshot> SimulatedAgent::Holdings(const std::string& job) {
  std::vector<v1::HeldSnapshot> all(snapshots_[job].begin(), snapshots_[job].end());
  all.insert(all.end(), copies_[job].held.begin(), copies_[job].held.end());
  return all;
}

bool SimulatedAgent::Fetch(const v1::Task& task, const v1::Snapshot& snapshot) {
  std::set<int> named;
  std::set<int> found;
  for (const v1::Peer& holder : task.holders()) {
    named.insert(holder.ranks().begin(), holder.ranks().end());
    const auto agent = world_.agents.find(holder.node());
    if (agent == world_.agents.end()) continue;
    for (const v1::HeldSnapshot& held : agent->second->Holdings(task.job_id())) {
      if (!IsSameSnapshot(held.snapshot(), snapshot)) continue;
      EXPECT_EQ(held.snapshot().DebugString(), snapshot.DebugString());
      found.insert(held.shards().begin(), held.shards().end());
    }
  }
  EXPECT_TRUE(named.empty() || *named.rbegin() < task.snapshot_shards());
  const bool whole = std::ssize(found) == task.snapshot_shards();
  world_.fetched_snapshots += whole ? 1 : 0;
  return whole;
}

void SimulatedAgent::Copy(const Running& running, bool faults) {
  const v1::Task& task = running.task;
  if (!task.has_copy_to()) return;
  const auto peer = world_.agents.find(task.copy_to().node());
  if (peer == world_.agents.end() ||
      peer->second->hello().node().peer_port() != task.copy_to().port()) {
    return Tell(running,
                Proto<v1::Report>(absl::StrCat("peer_refused: '", task.copy_to().node(), "'")));
  }
  const auto& secrets = peer->second->orders_.peer_secrets();
  const bool is_let_in = secrets.contains(task.job_id()) &&
                         secrets.at(task.job_id()) == orders_.peer_secrets().at(task.job_id());
  if (!is_let_in || snapshots_[task.job_id()].empty() || (faults && world_.OneIn(5))) return;
  Copies& theirs = peer->second->copies_[task.job_id()];
  const v1::HeldSnapshot& newest = snapshots_[task.job_id()].back();
  if (!theirs.held.empty() && IsSameSnapshot(theirs.held.back().snapshot(), newest.snapshot()))
    return;
  theirs.held.push_back(newest);
  if (theirs.held.size() > 4) theirs.held.pop_front();
  if (task.first_rank() != 0) return;
  theirs.relayed.clear();
  for (const v1::Report& report : unacknowledged_) {
    const bool ours = report.job_id() == task.job_id() && report.task() == task.number();
    if (ours && report.from_rank().report().has_progress())
      theirs.relayed.push_back(report.from_rank().report());
  }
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
      if (running.launched) Train(running, faults);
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
  std::deque<v1::HeldSnapshot>& slots = snapshots_[job.job_id()];
  if (group.snapshot.has_state() &&
      (slots.empty() || !IsSameSnapshot(slots.back().snapshot(), group.snapshot))) {
    *slots.emplace_back().mutable_snapshot() = group.snapshot;
    for (int index = 0; index < running.task.devices_size(); ++index)
      slots.back().add_shards(running.task.first_rank() + index);
    if (slots.size() > 2) slots.pop_front();
  }
  Copy(running, faults);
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
  if (std::exchange(running.ended, true) || !running.launched) return;
  world_.groups[running.task.train().folder()].ranks_alive -= running.task.devices_size();
}

void SimulatedAgent::End(Running& running, const std::string& exit, const std::string& why_not) {
  Kill(running);
  const bool started = why_not.empty() && (!exit.empty() || !running.task.has_train());
  auto report = Proto<v1::Report>(
      started
          ? absl::StrCat("ended { exits { ", exit, " } }")
          : absl::StrCat("ended { ", why_not.starts_with("snapshot") ? "" : "never_started: true ",
                         why_not, " }"));
  const std::string& job = running.task.job_id();
  v1::Report::Ended& ended = *report.mutable_ended();
  for (const v1::HeldSnapshot& held : snapshots_[job]) *ended.add_snapshots() = held.snapshot();
  for (const v1::HeldSnapshot& held : Holdings(job)) *ended.add_held() = held;
  ended.mutable_relayed()->Assign(copies_[job].relayed.begin(), copies_[job].relayed.end());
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
