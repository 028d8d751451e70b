#include "client/cli/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "client/cli/output.h"
#include "common/base/units.h"
#include "common/job/abilities.h"

namespace ballast {
namespace {

using v1::Event;
using v1::Job;

// What matters most comes first, since a terminal cuts the line short.
std::string DescribeStep(const Job& job, const v1::Step& step, const v1::Step& earlier) {
  std::string text = absl::StrFormat("step %s  loss %.4f", StepsOf(job, "/"), step.loss());
  if (job.results().has_validation_loss())
    absl::StrAppendFormat(&text, "  validation %.4f", job.results().validation_loss());
  if (job.step() < job.total_steps() && job.state() == Job::RUNNING) {
    const absl::Duration pace = step.step() > earlier.step()
                                    ? (FromProto(step.end_time()) - FromProto(earlier.end_time())) /
                                          (step.step() - earlier.step())
                                    : absl::Seconds(step.seconds());
    absl::StrAppend(
        &text, "  ",
        FormatSpan(absl::Ceil(pace * (job.total_steps() - job.step()), absl::Seconds(1))), " left");
  }
  if (step.rows_seen() > 0 && job.epoch_rows() > 0) {
    absl::StrAppendFormat(
        &text, "  epoch %.2f",
        static_cast<double>(step.rows_seen()) / static_cast<double>(job.epoch_rows()));
  }
  if (step.learning_rate() > 0) absl::StrAppendFormat(&text, "  rate %.3g", step.learning_rate());
  if (job.spec().training().precision() == "fp16" || step.loss_scale() != 1) {
    absl::StrAppendFormat(&text, "  scale %.10g", step.loss_scale());
  }
  // A script may count only its targets.
  if (const int64_t count = std::max(step.tokens(), step.target_tokens());
      count > 0 && step.seconds() > 0) {
    absl::StrAppend(
        &text, "  ",
        Grouped(std::llround(static_cast<double>(count) / std::max(step.seconds(), 1e-6))),
        step.tokens() > 0 ? " tokens/s" : " targets/s");
  }
  return text;
}

}  // namespace

Progress::Progress(absl::Time since)
    : since_(since), on_terminal_(isatty(STDOUT_FILENO) != 0), began_(SteadyNow()) {}

void Progress::Show(const v1::WatchJobResponse& update) {
  EraseBar();
  for (const Event& event : update.events()) ShowEvent(event);
  const Job& job = update.job();
  if (job.state() == Job::PAUSED || job.state() == Job::FAILED || job.state() == Job::CANCELLED)
    return;

  std::string status = job.activity().empty() ? job.state_reason() : job.activity();
  const bool runs = job.state() == Job::RUNNING && status.empty();
  const bool stepping = update.has_last_step() && (job.state() == Job::SUCCEEDED || runs);
  if (runs && AbilitiesOf(job.spec()).reports_steps)
    status = absl::StrCat("Training step ", job.step() + 1, " of ", job.total_steps(), ".");
  if (stepping) {
    if (update.last_step().attempt() != first_step_.attempt()) first_step_ = update.last_step();
    status = DescribeStep(job, update.last_step(), first_step_);
  }
  if (on_terminal_) {
    SetBar(job, status);
    DrawBar();
    return;
  }
  // Lines thin out as the run goes on, so that a week's log stays readable.
  const absl::Time now = SteadyNow();
  const absl::Duration gap = std::clamp((now - began_) / 10, absl::Seconds(2), absl::Minutes(5));
  const bool due = now - last_line_ >= gap || job.state() == Job::QUEUED ||
                   job.state() == Job::SUCCEEDED ||
                   (job.state() == Job::RUNNING && job.step() == 0);
  const bool told = job.state() == Job::RECOVERING;  // By its event.
  if (status.empty() || status == last_status_ || told || !due) return;
  Print(status);
  last_status_ = status;
  if (job.state() == Job::PREPARING || stepping) last_line_ = now;
}

void Progress::ShowOutput(const std::string& line) {
  EraseBar();
  Print(line);
  if (on_terminal_) DrawBar();
}

void Progress::ShowEvent(const Event& event) {
  constexpr int kRoutineShown = 5;
  const Event::Kind kind = event.kind();
  // The first and last lines tell of the states.
  if (kind == Event::STATE_CHANGED || FromProto(event.time()) < since_) return;
  const bool routine = kind == Event::OVERFLOWED || kind == Event::BATCH_SKIPPED ||
                       kind == Event::STEP_WIDENED || kind == Event::CHECKPOINT_COMMITTED;
  const int count = routine ? ++shown_[kind] : 0;
  if (count > kRoutineShown) return;
  Print(event.message(),
        count == kRoutineShown ? " (`ballast events` lists any more like this.)" : "");
}

void Progress::SetBar(const Job& job, const std::string& status) {
  constexpr int64_t kCells = 10;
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
  bar_ = line.substr(0, (sized ? window.ws_col : 80) - 1);
}

void Progress::DrawBar() {
  std::fputs(bar_.c_str(), stdout);
  std::fflush(stdout);
  bar_drawn_ = true;
}

void Progress::EraseBar() {
  if (!std::exchange(bar_drawn_, false)) return;
  std::fputs("\r\x1b[K", stdout);
  std::fflush(stdout);
}

}  // namespace ballast
