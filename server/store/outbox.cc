// Store: what is owed to trackers and webhooks.
#include "server/store/query.h"

namespace ballast {

void Store::SetTrackerDue(const std::string& job_id, const std::string& tracker, bool due) {
  Query(
      "INSERT INTO trackers (job_id, tracker, due) VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET due "
      "= ?3",
      job_id, tracker, due ? 1 : 0)
      .exec();
}

void Store::AdvanceTracker(const TrackerCursor& cursor) {
  Query("UPDATE trackers SET step = ? WHERE job_id = ? AND tracker = ?", cursor.step, cursor.job_id,
        cursor.tracker)
      .exec();
}

std::vector<TrackerCursor> Store::DueTrackers() {
  auto& query = Query("SELECT job_id, tracker, step FROM trackers WHERE due");
  std::vector<TrackerCursor> cursors;
  while (query.executeStep()) {
    cursors.push_back(
        {.job_id = query.getColumn(0), .tracker = query.getColumn(1), .step = query.getColumn(2)});
  }
  return cursors;
}

void Store::AddNotification(const Notification& notification) {
  Query("INSERT INTO notifications (job_id, url, text, time) VALUES (?, ?, ?, ?)",
        notification.job_id, notification.url, notification.text, ToProto(notification.time))
      .exec();
}

void Store::DeleteNotification(int64_t sequence) {
  Query("DELETE FROM notifications WHERE sequence = ?", sequence).exec();
}

std::vector<Notification> Store::NextNotifications() {
  auto& query =
      Query("SELECT min(sequence), job_id, url, text, time FROM notifications GROUP BY url");
  std::vector<Notification> all;
  while (query.executeStep()) {
    all.push_back({.sequence = query.getColumn(0),
                   .job_id = query.getColumn(1),
                   .url = query.getColumn(2),
                   .text = query.getColumn(3),
                   .time = FromProto(TimeIn(query.getColumn(4)))});
  }
  return all;
}

}  // namespace ballast
