#include "worker/agent/keeper/script_process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/ipc/process.h"
#include "common/job/command_job.h"
#include "worker/agent/watch/process_tree.h"

namespace ballast {
namespace {

void BecomeScript(const char* workdir) {
  if (chdir(workdir) != 0) _exit(1);  // It was there a moment ago. The restart will name it.
  // What the agent ignores, SIGPIPE for one, a program expects to die of.
  for (int number = 1; number < NSIG; ++number) std::signal(number, SIG_DFL);
  // When memory runs out, the kernel should take a rank before the agent or the server.
  const Fd score(open("/proc/self/oom_score_adj", O_WRONLY | O_CLOEXEC));
  std::ignore = write(score.get(), "500", 3);
}

}  // namespace

absl::Status ScriptProcess::Start(const v1::JobSpec& spec, const Path& workdir,
                                  const Environment& environment, int output) {
  ASSIGN_OR_RETURN(const Path program, FindProgram(spec, workdir, environment));
  ASSIGN_OR_RETURN(const File nothing, File::Open("/dev/null", O_RDONLY));
  const Command command{.arguments = {spec.command().begin(), spec.command().end()},
                        .descriptors = {{STDIN_FILENO, nothing.fd()},
                                        {STDOUT_FILENO, output},
                                        {STDERR_FILENO, output}},
                        .own_session = true,
                        .program = program,
                        .environment = EntriesOf(environment),
                        .before_exec = [&] { BecomeScript(workdir.c_str()); }};
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  // From here on we must outlive the agent, to end the tree. Its socket says when it is gone.
  prctl(PR_SET_PDEATHSIG, 0);
  ASSIGN_OR_RETURN(pid_, Spawn(command));
  return absl::OkStatus();
}

void ScriptProcess::Reap() {
  int status = 0;
  for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
    if (pid == pid_ && !status_) status_ = status;
  }
}

bool ScriptProcess::IsAlive() const { return !status_ && !IsDying(pid_); }

void ScriptProcess::Terminate() const {
  // It may not lead its group yet.
  if (kill(-pid_, SIGTERM) != 0 && !status_) kill(pid_, SIGTERM);
  kill(-pid_, SIGCONT);
}

bool ScriptProcess::GroupIsEmpty() const { return kill(-pid_, 0) != 0; }

bool ScriptProcess::Kill() {
  // Only the numbers of our own unreaped children are sure not to have been used again.
  for (const pid_t child : ChildrenOf(getpid())) {
    kill(-child, SIGKILL);
    kill(child, SIGKILL);
  }
  if (!status_) kill(pid_, SIGKILL);
  Reap();
  siginfo_t ignored{};
  return waitid(P_ALL, 0, &ignored, WEXITED | WNOHANG | WNOWAIT) == 0;
}

}  // namespace ballast
