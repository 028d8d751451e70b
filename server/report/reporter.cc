#include "server/report/reporter.h"

#include <condition_variable>
#include <set>

#include "common/base/log.h"
#include "common/base/proto_json.h"
#include "common/job/spec.h"
#include "server/recovery/policy.h"
#include "server/report/integration.h"
#include "server/report/news.h"

namespace ballast {

namespace {

constexpr absl::Duration kReportInterval = absl::Milliseconds(500);
// Of processes for trackers, and as many again for webhooks. The rest wait for their turn.
constexpr int kMostCouriers = 32;
// From a job's stop, or a notification's making.
constexpr absl::Duration kGiveUpAfter = absl::Hours(24);

// False once `stop` is asked.
bool Rest(absl::Duration span, const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, absl::ToChronoMilliseconds(span),
                                         [] { return false; });
  return !stop.stop_requested();
}

Environment EnvironmentFor(const v1::JobRecord& record, const ReportOptions& options) {
  Environment environment;
  if (options.trusts_submitters) {
    environment = FromProto(record.environment());
    std::erase_if(environment, [](const auto& each) { return !IsTrackerSetting(each.first); });
  }
  environment.merge(OwnEnvironment());
  return environment;
}

// Otherwise it needs no process yet, or no longer.
bool IsLive(const v1::JobRecord& record) {
  return record.has_running() || IsStopped(record.job().state());
}

}  // namespace

absl::Status ReportOptions::CheckWebhook(const std::string& url) const {
  const std::string host = HostOfWebhook(url);
  if (!host.empty() && std::ranges::any_of(notify_hosts, [&](const std::string& each) {
        return absl::EqualsIgnoreCase(each, host);
      })) {
    return absl::OkStatus();
  }
  if (host.empty()) return Invalid("notify must be an http:// or https:// address.");
  return absl::PermissionDeniedError(absl::StrCat(
      "notify: the server may not post to ", host, ". Its operator allows that with --notify-host ",
      host, ", or for the local service with BALLAST_NOTIFY_HOSTS, as it starts."));
}

Reporter::Reporter(Core& core, ReportOptions options)
    : core_(core),
      options_(std::move(options)),
      dispatcher_(std::bind_front(&Reporter::Dispatch, this)) {}

void Reporter::Dispatch(const std::stop_token& stop) {
  while (Rest(kReportInterval, stop)) {
    // Before the read, which so sees all that they have written.
    std::erase_if(couriers_, [](const auto& each) { return each.second.done.load(); });
    std::vector<TrackerCursor> trackers;
    std::vector<Notification> notifications;
    core_
        .Read([&](Store& store) {
          notifications = store.NextNotifications();
          trackers = store.DueTrackers();
          std::erase_if(trackers, [&](const TrackerCursor& each) {
            return couriers_.contains(each.job_id + each.tracker) ||
                   !IsLive(store.FindJob(each.job_id).value_or(v1::JobRecord()));
          });
          return absl::OkStatus();
        })
        .IgnoreError();
    for (const Notification& each : notifications) {
      if (couriers_.size() < size_t{2} * kMostCouriers)
        Launch(each.url, std::bind_front(&Reporter::Post, this, each));
    }
    for (const TrackerCursor& each : trackers) {
      if (couriers_.size() < kMostCouriers)
        Launch(each.job_id + each.tracker, std::bind_front(&Reporter::Track, this, each));
    }
  }
}

void Reporter::Launch(const std::string& key, std::function<void(const std::stop_token&)> errand) {
  const auto [entry, is_new] = couriers_.try_emplace(key);
  if (!is_new) return;
  entry->second.thread = std::jthread(
      [&done = entry->second.done, errand = std::move(errand)](const std::stop_token& stop) {
        errand(stop);
        done = true;
      });
}

void Reporter::Track(TrackerCursor cursor, const std::stop_token& stop) {
  std::optional<Integration> integration;
  int failures = 0;
  // Of errors since the last delivery, each up to its first colon.
  std::set<std::string> told;
  for (absl::Duration rest; Rest(rest, stop);) {
    std::optional<v1::JobRecord> record;
    v1::Delivery news;
    const absl::Status read = core_.Read([&](Store& store) {
      record = store.FindJob(cursor.job_id);
      if (record) news = NewsOf(store, *record, cursor.step);
      return absl::OkStatus();
    });
    if (!read.ok() || !record) return;
    const bool is_wanted = std::ranges::count(record->job().spec().report_to(), cursor.tracker) > 0;
    const bool has_news = LastStepIn(news) > cursor.step;
    rest = has_news ? absl::ZeroDuration() : kReportInterval;
    if (is_wanted && !has_news && !news.is_last()) continue;

    v1::Receipt receipt;
    // A job that never made a step gets no run.
    if (is_wanted && LastStepIn(news) >= 0) {
      if (!integration) integration.emplace(cursor.tracker, EnvironmentFor(*record, options_));
      news.set_folder(options_.tensorboard_folder);
      receipt = integration->Deliver(news, stop);
    }
    if (stop.stop_requested()) return;
    const bool delivered = receipt.error().empty();
    const bool gives_up =
        !delivered &&
        (receipt.is_refused() || (IsStopped(record->job().state()) &&
                                  absl::Now() - FromProto(record->stop_time()) > kGiveUpAfter));
    if (!delivered &&
        (told.insert(receipt.error().substr(0, receipt.error().find(':'))).second || gives_up)) {
      Warn(cursor.job_id, absl::StrCat("report_to: ", cursor.tracker,
                                       " did not take the job's steps: ", receipt.error(),
                                       gives_up ? "" : " It gets them all once it does."));
    }
    if (!delivered && !gives_up) {
      rest = BackOff(++failures);
      continue;
    }
    if (delivered) cursor.step = LastStepIn(news);
    failures = 0;
    told.clear();
    const bool is_over = gives_up || !is_wanted || news.is_last();
    core_.NoteClientCall();
    core_
        .Write([&](Cluster& cluster, absl::Time now) {
          cluster.store().AdvanceTracker(cursor);
          const bool is_known = receipt.run().empty() ||
                                (record->job().tracker_runs().contains(cursor.tracker) &&
                                 record->job().tracker_runs().at(cursor.tracker) == receipt.run());
          if (!is_over && is_known) return absl::OkStatus();
          return cluster
              .Change(cursor.job_id, now,
                      [&](JobEdit& edit) {
                        if (!is_known)
                          (*edit.job.mutable_tracker_runs())[cursor.tracker] = receipt.run();
                        // It may have been resumed meanwhile.
                        const bool is_as_read =
                            edit.job.state() == record->job().state() &&
                            FromProto(edit.record.stop_time()) == FromProto(record->stop_time());
                        if (is_over && is_as_read)
                          edit.store.SetTrackerDue(cursor.job_id, cursor.tracker, false);
                        return absl::OkStatus();
                      })
              .status();
        })
        .IgnoreError();
    if (is_over) return;
    // Steps go in batches, however fast they are made.
    if (news.steps_size() < 100) rest = kReportInterval;
  }
}

void Reporter::Post(const Notification& notification, const std::stop_token& stop) {
  v1::Delivery delivery;
  delivery.set_url(notification.url);
  delivery.set_text(notification.text);
  Integration integration("webhook", OwnEnvironment());
  // The operator may have withdrawn the host since.
  std::string error(options_.CheckWebhook(notification.url).message());
  for (int failures = 0; error.empty();) {
    const v1::Receipt receipt = integration.Deliver(delivery, stop);
    if (receipt.error().empty()) break;
    if (receipt.is_refused() || absl::Now() - notification.time > kGiveUpAfter) {
      error = absl::StrCat("notify: ", HostOfWebhook(notification.url),
                           " did not take a message: ", receipt.error());
    } else if (!Rest(BackOff(++failures), stop)) {
      return;
    }
  }
  if (!error.empty()) Warn(notification.job_id, error);
  core_
      .Write([&](Cluster& cluster, absl::Time /*now*/) {
        cluster.store().DeleteNotification(notification.sequence);
        return absl::OkStatus();
      })
      .IgnoreError();
}

void Reporter::Warn(const std::string& job_id, const std::string& message) {
  Log(job_id, ": ", message);
  core_
      .Write([&](Cluster& cluster, absl::Time now) {
        return cluster
            .Change(job_id, now,
                    [&](JobEdit& edit) {
                      edit.Note(v1::Event::WARNING, AsUtf8(message));
                      return absl::OkStatus();
                    })
            .status();
      })
      .IgnoreError();
}

}  // namespace ballast
