#include "worker/trainer/warm_parent.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/ipc/descriptors.h"
#include "common/ipc/line_channel.h"
#include "common/ipc/process.h"

namespace ballast {
namespace {

// Forks, and lets the process in between die. So the rank becomes the child of the
// agent, which reaps it like any other and needs us no more. Returns only in the rank.
void HandOverTo(pid_t agent) {
  const pid_t between = getpid();
  if (const pid_t rank = fork(); rank != 0) {
    _exit(rank > 0 && send(kChannelFd, &rank, sizeof rank, MSG_NOSIGNAL) == sizeof rank ? 0 : 1);
  }
  setsid();
  while (getppid() == between) usleep(100);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != agent) _exit(1);  // It died before we asked to be told.
}

void Inherit(const std::vector<Fd>& handed) {
  dup2(handed.front().get(), STDOUT_FILENO);
  dup2(handed.front().get(), STDERR_FILENO);
  // They were received in rising order above the socket, so none is overwritten before it has
  // moved.
  int target = kChannelFd;
  for (size_t i = 1; i < handed.size(); ++i) dup2(handed[i].get(), target++);
  CloseFrom(target);
}

// When the kernel must kill for memory, a rank is cheaper to lose than an agent or a server.
void OfferToOomKiller() {
  if (absl::StatusOr<File> score = File::Open("/proc/self/oom_score_adj", O_WRONLY); score.ok()) {
    score->Write("1000").IgnoreError();
  }
}

}  // namespace

bool ForkRanks() {
  const pid_t agent = getppid();
  // A cluster manager sends it to every process at once. The agent ends us, and ranks save.
  std::signal(SIGTERM, SIG_IGN);
  // Static, since a rank goes on using their numbers.
  static std::vector<Fd> handed;
  while (!(handed = ReceiveDescriptors(kChannelFd)).empty()) {
    const pid_t between = fork();
    if (between == 0) {
      HandOverTo(agent);
      Inherit(handed);
      OfferToOomKiller();
      prctl(PR_SET_NAME, "ballast-rank");
      return true;
    }
    handed.clear();
    if (between < 0 || WaitFor(between) != 0) break;
  }
  return false;
}

}  // namespace ballast
