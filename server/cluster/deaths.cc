// Cluster: nodes that die, or that take too long to leave.
#include <algorithm>

#include "common/base/units.h"
#include "server/cluster/cluster.h"
#include "server/job/task_end.h"

namespace ballast {
namespace {

// The server hears of a SIGTERM a little after the clock has begun to run.
constexpr double kMostOfNotice = 0.9;

}  // namespace

void Cluster::Detach(const std::string& node, int64_t session, absl::Time now) {
  if (!nodes_.contains(node) || nodes_.at(node).session != session) return;
  nodes_.at(node).session = 0;
  nodes_.at(node).closed = true;
  wants_schedule_ = true;
  for (auto& [id, record] : jobs_) {
    if (PartOn(record, node) != nullptr) LoseClearlyDead(record, now);
  }
}

void Cluster::LoseClearlyDead(v1::JobRecord& record, absl::Time now) {
  for (int index = 0; index < record.running().parts_size(); ++index) {
    const Running& running = record.running();
    const Running::Part part = running.parts(index);
    const NodeState& node = nodes_.at(part.node());
    const bool broken =
        std::ranges::any_of(running.outcome().exits(),
                            [](const v1::RankExit& exit) { return exit.failure().lost_peer(); });
    const bool out_of_time = node.record.leaving() && node.record.node().notice_seconds() > 0 &&
                             now - FromProto(node.record.leave_time()) >=
                                 kMostOfNotice * absl::Seconds(node.record.node().notice_seconds());
    if (!node.closed || !IsAwaited(running, part) || !(broken || part.refused() || out_of_time))
      continue;
    std::string detail =
        absl::StrCat(part.node(), " died: its connections to the server and to the ",
                     "job's other nodes closed.");
    if (node.record.leaving()) {
      detail =
          absl::StrCat(part.node(), " died ", FormatSpan(now - FromProto(node.record.leave_time())),
                       " after its SIGTERM, before it had handed over.");
    }
    // It may only have lost both links, so its ranks are fenced all the same.
    Edit(record, now, [&](JobEdit& edit) {
      LoseNode(edit, part.node(), detail, /*cut_off=*/true);
      CountFaults(record, now);
    });
  }
}

void Cluster::LoseTasksOf(const std::string& node, const std::string& detail, bool cut_off,
                          absl::Time now) {
  for (auto& [id, record] : jobs_) {
    if (PartOn(record, node) == nullptr && !HoldsSnapshot(record, node)) continue;
    Edit(record, now, [&](JobEdit& edit) {
      LoseNode(edit, node, detail, cut_off);
      CountFaults(record, now);
    });
  }
}

void Cluster::NoteLateHandOver(v1::JobRecord& record, const Running& ended, absl::Time now) {
  for (const Running::Part& part : ended.parts()) {
    const v1::NodeRecord& node = nodes_.at(part.node()).record;
    const absl::Duration notice = absl::Seconds(node.node().notice_seconds());
    const absl::Duration took = now - FromProto(node.leave_time());
    if (!node.leaving() || notice == absl::ZeroDuration() || took <= notice) continue;
    if (part.node() == ended.lost_node()) continue;
    Open(record, now)
        .Note(v1::Event::WARNING,
              absl::StrCat(part.node(), " took ", FormatSpan(took), " to hand over, ",
                           FormatSpan(took - notice), " more than its notice of ",
                           FormatSpan(notice), "."));
  }
}

}  // namespace ballast
