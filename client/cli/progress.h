#pragma once

#include <map>
#include <string>

#include "absl/time/time.h"
#include "ballast/v1/coordinator.pb.h"

namespace ballast {

// Shows a job as it runs: a bar on a terminal, and a line now and then elsewhere.
class Progress {
 public:
  // Events from before then are old news.
  explicit Progress(absl::Time since);
  ~Progress() { EraseBar(); }

  void Show(const v1::WatchJobResponse& update);
  // A line of the job's own output, above the bar.
  void ShowOutput(const std::string& line);

 private:
  void ShowEvent(const v1::Event& event);
  void SetBar(const v1::Job& job, const std::string& status);
  void DrawBar();
  void EraseBar();

  absl::Time since_;
  bool on_terminal_;
  std::string bar_;
  bool bar_drawn_ = false;
  std::map<v1::Event::Kind, int> shown_;
  std::string last_status_;
  absl::Time last_line_ = absl::InfinitePast();
  absl::Time began_;
  // The first step seen of the present attempt. The pace is measured from it.
  v1::Step first_step_;
};

}  // namespace ballast
