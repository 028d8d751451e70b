#pragma once

#include <map>
#include <string>

#include "absl/time/time.h"
#include "ballast/v1/coordinator.pb.h"

namespace ballast {

// Shows a job as it runs: a bar on a terminal, and a line now and then elsewhere.
class Progress {
 public:
  Progress();
  ~Progress() { EraseBar(); }

  void Show(const v1::WatchJobResponse& update);

 private:
  void ShowEvent(const v1::Event& event);
  void DrawBar(const v1::Job& job, const std::string& status);
  void EraseBar();

  bool on_terminal_;
  bool bar_drawn_ = false;
  std::map<v1::Event::Kind, int> shown_;
  std::string last_status_;
  absl::Time last_line_ = absl::InfinitePast();
  absl::Time began_;
  // The first step seen of the present attempt. The pace is measured from it.
  v1::Step first_step_;
};

}  // namespace ballast
