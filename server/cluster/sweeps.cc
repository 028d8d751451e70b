// Cluster: sweeps. A trial is an ordinary job. The sweep holds it until it can take over another's
// preparation or steps, and pauses it at the end of each round of halving.
#include "absl/strings/str_format.h"
#include "common/base/status.h"
#include "common/base/units.h"
#include "common/job/results.h"
#include "common/job/spec.h"
#include "server/cluster/cluster.h"
#include "server/job/forks.h"
#include "server/job/orders.h"
#include "server/job/replay.h"
#include "server/job/requests.h"
#include "server/sweep/ranking.h"
#include "server/sweep/sharing.h"

namespace ballast {

namespace {

using v1::Job;
using Trial = v1::Sweep::Trial;

// In Branch.step, until the trunk is prepared and the trials' lengths are known.
constexpr int kUnplanned = -1;

Trial& TrialOf(v1::SweepRecord& sweep, const std::string& id) {
  return *std::ranges::find(*sweep.mutable_sweep()->mutable_trials(), id, &Trial::job_id);
}

bool IsOver(const v1::JobRecord* record) {
  return record == nullptr || record->job().has_end_time();
}

absl::StatusOr<v1::JobSpec> CompleteTrial(Store& store, v1::JobSpec spec,
                                          const v1::SweepSpec& sweep) {
  RETURN_IF_ERROR(CompleteSpec(spec));
  RETURN_IF_ERROR(ResolveAfter(store, spec));
  const bool is_ours = AbilitiesOf(spec).has_fixed_inputs;
  if (!is_ours && sweep.has_halving())
    return Invalid(
        "sweep.halving needs Ballast's own trainer: a command cannot be stopped at a step.");
  if (is_ours && sweep.metric() != "loss" && sweep.metric() != "step" && !HasValidation(spec)) {
    return Invalid("sweep.metric is ", sweep.metric(),
                   ", which needs data.validation or data.validation_fraction. Or set it to loss.");
  }
  return spec;
}

}  // namespace

absl::StatusOr<std::string> Cluster::CreateSweep(
    const v1::CreateSweepRequest& request, const v1::Token& owner,
    const std::function<std::string(std::string_view kind)>& new_id, absl::Time now) {
  if (request.request_id().size() > kMaxRequestIdBytes)
    return Invalid("request_id is longer than ", kMaxRequestIdBytes, " bytes.");
  const v1::SweepSpec& wanted = request.spec().sweep();
  const std::string checksum = ChecksumOf(request.spec());
  if (const std::optional<v1::SweepRecord> earlier =
          store_.FindSweepRequest(request.request_id())) {
    if (earlier->request_checksum() == checksum && earlier->sweep().user() == owner.user())
      return earlier->sweep().id();
    return absl::AlreadyExistsError(absl::StrCat("request_id was used for ", earlier->sweep().id(),
                                                 ", with another spec or user."));
  }
  std::vector<v1::JobSpec> specs;
  for (const auto& trial : request.trials()) {
    ASSIGN_OR_RETURN(specs.emplace_back(), CompleteTrial(store_, trial.spec(), wanted));
  }
  RETURN_IF_ERROR(CheckRoomFor(request.trials_size()));

  std::string id = new_id("sweep");
  while (store_.FindSweep(id)) id = new_id("sweep");
  v1::SweepRecord& record = sweeps_[id];
  record.set_request_checksum(checksum);
  record.set_factor(wanted.halving().factor());
  *record.mutable_notify() = request.spec().notify();
  v1::Sweep& sweep = *record.mutable_sweep();
  sweep.set_id(id);
  sweep.set_name(request.spec().has_name() ? request.spec().name() : "sweep");
  sweep.set_user(owner.user());
  *sweep.mutable_create_time() = ToProto(now);
  sweep.set_metric(wanted.metric());
  sweep.set_goal(wanted.goal());
  sweep.set_round(1);
  sweep.set_rounds(wanted.halving().rounds());

  v1::CreateJobRequest shared;
  if (request.has_environment()) *shared.mutable_environment() = request.environment();
  *shared.mutable_uploads() = request.uploads();
  std::map<std::string, std::string> first_with_key;
  for (int index = 0; const v1::JobSpec& spec : specs) {
    v1::JobRecord& job = Add(spec, shared, owner, std::bind_front(new_id, "job"), now);
    Trial& trial = *sweep.add_trials();
    trial.set_job_id(job.job().id());
    *trial.mutable_settings() = request.trials(index++).settings();
    const std::string key = PreparationKey(spec);
    const auto [first, is_first] = first_with_key.try_emplace(key, trial.job_id());
    Edit(job, now, [&](JobEdit& edit) {
      edit.job.set_sweep(id);
      edit.record.set_pause_divisor(PauseDivisor(record));
      if (is_first || key.empty()) return;
      edit.record.set_held(true);
      edit.job.set_state_reason(
          absl::StrCat("Waiting to share the preparation of ", first->second, "."));
      v1::SweepRecord::Branch& branch = (*record.mutable_branches())[trial.job_id()];
      branch.set_trunk(first->second);
      branch.set_step(kUnplanned);
    });
  }
  store_.PutSweep(record, request.request_id());
  return id;
}

void Cluster::CancelSweep(const std::string& id, absl::Time now) {
  const auto found = sweeps_.find(id);
  if (found == sweeps_.end()) return;
  for (const Trial& trial : found->second.sweep().trials()) {
    if (trial.lost_round() == 0) Change(trial.job_id(), now, CancelJob).IgnoreError();
  }
  EndSweep(found->second, now);
  store_.PutSweep(found->second);
  sweeps_.erase(found);
}

bool Cluster::AwaitsTrunk(const v1::JobRecord& record) const {
  const auto sweep = sweeps_.find(record.job().sweep());
  return sweep != sweeps_.end() && sweep->second.branches().contains(record.job().id());
}

void Cluster::AdvanceSweeps(absl::Time now) {
  for (auto& [id, sweep] : sweeps_) {
    bool changed = PlanBranches(sweep, now);
    changed |= StartBranches(sweep, now);
    changed |= EndRound(sweep, now);
    if (std::ranges::all_of(sweep.sweep().trials(), [&](const Trial& trial) {
          const v1::JobRecord* record = Find(trial.job_id());
          return IsOver(record) || (trial.lost_round() > 0 && IsStopped(record->job().state()));
        })) {
      EndSweep(sweep, now);
      changed = true;
    }
    if (changed) store_.PutSweep(sweep);
  }
  std::erase_if(sweeps_, [](const auto& each) { return each.second.sweep().has_end_time(); });
}

// Each trial branches off the earlier one that it agrees with for longest.
bool Cluster::PlanBranches(v1::SweepRecord& sweep, absl::Time now) {
  std::map<std::string, std::vector<v1::JobRecord*>> earlier_by_root;
  for (const Trial& trial : sweep.sweep().trials()) {
    const auto entry = sweep.mutable_branches()->find(trial.job_id());
    if (entry == sweep.mutable_branches()->end() || entry->second.step() != kUnplanned) continue;
    v1::SweepRecord::Branch& branch = entry->second;
    v1::JobRecord* root = Find(branch.trunk());
    v1::JobRecord* record = Find(trial.job_id());
    if (record == nullptr || root == nullptr || !root->has_plan()) continue;
    std::vector<v1::JobRecord*>& earlier =
        earlier_by_root.try_emplace(root->job().id(), 1, root).first->second;
    v1::JobRecord* trunk = root;
    branch.set_step(0);
    for (v1::JobRecord* each : earlier) {
      const int shared = SharedSteps(each->job().spec(), record->job().spec(), root->plan());
      if (shared <= branch.step()) continue;
      branch.set_step(shared);
      trunk = each;
    }
    earlier.push_back(record);
    if (branch.step() == 0) continue;
    branch.set_trunk(trunk->job().id());
    Edit(*trunk, now, [&](JobEdit& edit) { edit.record.add_branch_steps(branch.step()); });
    if (IsStopped(record->job().state())) continue;
    Explain(*record,
            absl::StrCat("Waiting for ", branch.trunk(), ", whose first ", branch.step(),
                         " steps are its own too."),
            now);
  }
  return !earlier_by_root.empty();
}

bool Cluster::StartBranches(v1::SweepRecord& sweep, absl::Time now) {
  bool changed = false;
  for (Trial& trial : *sweep.mutable_sweep()->mutable_trials()) {
    if (!sweep.branches().contains(trial.job_id())) continue;
    const v1::SweepRecord::Branch branch = sweep.branches().at(trial.job_id());
    const v1::JobRecord* trunk = Find(branch.trunk());
    const int lost_round = TrialOf(sweep, branch.trunk()).lost_round();
    const bool is_ready = IsOver(trunk) ||
                          (trunk->has_plan() && trunk->last_checkpoint_step() >= branch.step()) ||
                          (lost_round > 0 && IsStopped(trunk->job().state()));
    if (!is_ready) continue;
    changed = true;
    sweep.mutable_branches()->erase(trial.job_id());
    v1::JobRecord* record = Find(trial.job_id());
    // With nothing to take, it is released to prepare for itself.
    if (record == nullptr || !record->closed_reason().empty() || trunk == nullptr ||
        !trunk->has_plan() || !trunk->closed_reason().empty() ||
        PreparationKey(trunk->job().spec()) != PreparationKey(record->job().spec())) {
      continue;
    }
    // Its user may have changed either since.
    const int agreed = trunk->job().changes().empty()
                           ? SharedSteps(trunk->job().spec(), record->job().spec(), trunk->plan())
                           : 0;
    trial.set_shared_steps(
        std::max(0, std::min({branch.step(), agreed, trunk->last_checkpoint_step()})));
    const bool loses =
        lost_round > 0 && trial.shared_steps() > 0 && trial.shared_steps() < branch.step();
    if (loses) trial.set_lost_round(lost_round);
    Edit(*record, now, [&](JobEdit& edit) {
      StartFrom(edit, *trunk, trial.shared_steps());
      // So far it is the very run that has lost.
      if (loses) edit.record.set_pause_divisor(INT32_MAX);
    });
  }
  return changed;
}

bool Cluster::EndRound(v1::SweepRecord& sweep, absl::Time now) {
  const int round = sweep.sweep().round();
  std::vector<v1::JobRecord*> in_race;
  std::vector<const v1::Job*> ranked;
  bool is_complete = round <= sweep.sweep().rounds();
  for (const Trial& trial : sweep.sweep().trials()) {
    v1::JobRecord* record = Find(trial.job_id());
    if (IsOver(record) || record->pause_divisor() == 0) continue;
    const bool is_there = HasReachedPauseStep(*record);
    if (is_there && !record->has_running() && !IsStopped(record->job().state()) &&
        !record->has_pause_reason()) {
      const std::string reason =
          trial.lost_round() > 0
              ? "The trial whose steps it shares has lost. A resume goes on exactly."
              : "It waits to be compared with the sweep's other trials.";
      Edit(*record, now,
           [&](JobEdit& edit) { StopJob(edit, {.state = Job::PAUSED, .reason = reason}); });
    }
    if (trial.lost_round() > 0) continue;
    in_race.push_back(record);
    // One that still shares its trunk's steps shares its fate.
    if (sweep.branches().contains(trial.job_id())) continue;
    is_complete = is_complete && is_there && record->job().state() == Job::PAUSED;
    // One that branched off further on has nothing to show for this round.
    if (record->job().step() == PauseStep(*record)) ranked.push_back(&record->job());
  }
  if (!is_complete || in_race.empty()) return false;

  const std::vector<std::string> losers = Losers(sweep, ranked);
  sweep.mutable_sweep()->set_round(round + 1);
  for (v1::JobRecord* record : in_race) {
    Edit(*record, now, [&](JobEdit& edit) {
      if (std::ranges::count(losers, edit.job.id()) > 0) {
        TrialOf(sweep, edit.job.id()).set_lost_round(round);
        edit.job.set_state_reason(absl::StrCat("Other trials had a better ", sweep.sweep().metric(),
                                               " after round ", round,
                                               " of halving. A resume goes on exactly."));
        return edit.Note(v1::Event::STATE_CHANGED, edit.job.state_reason());
      }
      edit.record.set_pause_divisor(PauseDivisor(sweep));
      if (edit.record.held()) return;
      edit.Enter(Queued());
      edit.Note(v1::Event::STATE_CHANGED,
                absl::StrCat("It goes on after round ", round, " of halving."));
    });
  }
  return true;
}

void Cluster::EndSweep(v1::SweepRecord& sweep, absl::Time now) {
  *sweep.mutable_sweep()->mutable_end_time() = ToProto(now);
  const v1::Sweep standings = Standings(sweep, std::bind_front(&Cluster::Find, this));
  const std::string text = absl::StrCat(standings.name(), " (", standings.id(), ") has ended. ",
                                        DescribeOutcome(standings));
  for (const std::string& url : sweep.notify())
    store_.AddNotification({.job_id = standings.id(), .url = url, .text = text, .time = now});
}

}  // namespace ballast
