#include "client/cli/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "client/cli/output.h"
#include "common/base/units.h"

namespace ballast {
namespace {

using v1::Event;
using v1::Job;

std::string DescribeStep(const Job& job, const v1::Step& step, const v1::Step& earlier) {
  std::string text = absl::StrFormat("step %s  loss %.4f", StepsOf(job, "/"), step.loss());
  if (step.has_validation_loss()) {
    absl::StrAppendFormat(&text, "  validation %.4f", step.validation_loss());
  }
  if (job.spec().training().precision() == "fp16" || step.loss_scale() != 1) {
    absl::StrAppendFormat(&text, "  scale %.10g", step.loss_scale());
  }
  if (step.target_tokens() > 0 && step.seconds() > 0) {
    absl::StrAppendFormat(&text, "  %s tokens/s",
                          Grouped(std::llround(static_cast<double>(step.target_tokens()) /
                                               std::max(step.seconds(), 1e-6))));
  }
  if (step.step() > earlier.step() && job.step() < job.total_steps()) {
    const absl::Duration pace = (FromProto(step.end_time()) - FromProto(earlier.end_time())) /
                                (step.step() - earlier.step());
    absl::StrAppend(&text, "  ", FormatSpan(pace * (job.total_steps() - job.step())), " left");
  }
  return text;
}

}  // namespace

Progress::Progress() : on_terminal_(isatty(STDOUT_FILENO) != 0), began_(SteadyNow()) {}

void Progress::Show(const v1::WatchJobResponse& update) {
  EraseBar();
  for (const Event& event : update.events()) ShowEvent(event);
  const Job& job = update.job();
  if (job.state() == Job::PAUSED || job.state() == Job::FAILED || job.state() == Job::CANCELLED)
    return;

  const bool stepping =
      update.has_last_step() && (job.state() == Job::SUCCEEDED ||
                                 (job.state() == Job::RUNNING && job.state_reason().empty()));
  std::string status = job.state_reason();
  if (stepping) {
    if (update.last_step().attempt() != first_step_.attempt()) first_step_ = update.last_step();
    status = DescribeStep(job, update.last_step(), first_step_);
  }
  if (on_terminal_) {
    DrawBar(job, status);
    return;
  }
  // Lines thin out as the run goes on, so that a week's log stays readable.
  const absl::Time now = SteadyNow();
  const absl::Duration gap = std::clamp((now - began_) / 10, absl::Seconds(2), absl::Minutes(5));
  const bool due =
      now - last_line_ >= gap || job.state() == Job::QUEUED || job.state() == Job::SUCCEEDED;
  const bool told = job.state() == Job::RECOVERING;  // By its event.
  if (status.empty() || status == last_status_ || told || !due) return;
  Print(status);
  last_status_ = status;
  if (job.state() != Job::QUEUED) last_line_ = now;
}

void Progress::ShowEvent(const Event& event) {
  constexpr int kRoutineShown = 5;
  const Event::Kind kind = event.kind();
  if (kind == Event::STATE_CHANGED) return;  // The first and last lines say that.
  const bool routine = kind == Event::OVERFLOWED || kind == Event::BATCH_SKIPPED ||
                       kind == Event::STEP_WIDENED || kind == Event::CHECKPOINT_COMMITTED;
  const int count = routine ? ++shown_[kind] : 0;
  if (count > kRoutineShown) return;
  Print(event.message(),
        count == kRoutineShown ? " (`ballast events` lists any more like this.)" : "");
}

void Progress::DrawBar(const Job& job, const std::string& status) {
  constexpr int64_t kCells = 20;
  winsize window{};
  const bool sized = ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col > 0;
  std::string line = status;
  if (job.total_steps() > 0) {
    // A script may go past the total that it gave.
    const int64_t full = std::min(kCells, kCells * job.step() / job.total_steps());
    line = absl::StrCat("[", std::string(full, '#'), std::string(kCells - full, '.'), "] ", status);
  }
  std::ranges::replace_if(line, absl::ascii_iscntrl, ' ');
  // A line that wrapped could not be erased.
  std::fputs(line.substr(0, (sized ? window.ws_col : 80) - 1).c_str(), stdout);
  std::fflush(stdout);
  bar_drawn_ = true;
}

void Progress::EraseBar() {
  if (!std::exchange(bar_drawn_, false)) return;
  std::fputs("\r\x1b[K", stdout);
  std::fflush(stdout);
}

}  // namespace ballast
