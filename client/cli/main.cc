// ballast: the command line.
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "client/cli/commands.h"
#include "client/cli/completion.h"
#include "client/cli/node_export.h"
#include "client/cli/output.h"
#include "client/cli/supervisor.h"
#include "common/base/proto_json.h"
#include "common/base/suggest.h"
#include "common/export/export_task.h"
#include "common/rpc/command_line.h"

namespace ballast {
namespace {

int ExitStatus(const absl::Status& status) {
  switch (status.code()) {
    case absl::StatusCode::kOk:
      return 0;
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kNotFound:
    case absl::StatusCode::kFailedPrecondition:
    case absl::StatusCode::kUnauthenticated:
    case absl::StatusCode::kPermissionDenied:
    case absl::StatusCode::kResourceExhausted:
      return 2;
    case absl::StatusCode::kUnavailable:
      return 3;
    default:
      return 1;
  }
}

class CommandLine {
 public:
  CommandLine() {
    app_.require_subcommand(1);
    app_.fallthrough();
    app_.add_option("--server", server_,
                    "Another server's HOST:PORT; its token goes in BALLAST_TOKEN")
        ->envname("BALLAST_SERVER");
    app_.add_option("--ca-file", trust_.ca_file, "PEM, to check that server's certificate with")
        ->type_name("FILE")
        ->envname("BALLAST_CA_FILE");
    app_.add_flag("--insecure", trust_.insecure, "No TLS, although that server is not on loopback")
        ->envname("BALLAST_INSECURE");
    AddJobCommands();
    AddOperatorCommands();
    AddReadingCommands();
    AddServiceCommands();
    Add("completion", "Print the script that makes a shell complete these commands",
        [this] {
          std::fputs(std::string(CompletionScripts().at(shell_)).c_str(), stdout);
          return absl::OkStatus();
        })
        .add_option("SHELL", shell_, "Which")
        ->required()
        ->check(CLI::IsMember(CompletionScripts()));
  }

  int Run(int argc, char** argv) {
    if (argc == 1) {
      WriteLine(stderr, app_.help());
      return 2;
    }
    if (argc > 2 && std::string_view(argv[1]) == "__complete") {
      return CompleteWords({argv + 2, argv + argc}) ? 0 : 1;
    }
    if (argv[1][0] != '-' && app_.get_subcommand_no_throw(argv[1]) == nullptr) {
      std::vector<std::string> names;
      for (const CLI::App* command : app_.get_subcommands({})) names.push_back(command->get_name());
      WriteLine(stderr, absl::StrCat("\"", argv[1], "\" is not a command of ballast. ",
                                     Suggest(argv[1], names)));
      return 2;
    }
    if (const std::optional<int> done = ParseFlags(app_, argc, argv)) return *done;
    const absl::Status status = action_();
    if (!status.ok()) WriteLine(stderr, status.message());
    return ExitStatus(status);
  }

 private:
  // What a command takes.
  enum Takes : uint8_t { kFile = 1, kId = 2, kSet = 4, kJson = 8 };

  Client Connect() const {
    if (server_.empty()) return Client(Home::Find());
    const char* token = std::getenv("BALLAST_TOKEN");
    return {server_, std::string(absl::StripAsciiWhitespace(token == nullptr ? "" : token)),
            trust_};
  }

  bool CompleteWords(const std::vector<std::string>& words) {
    app_.set_version_flag("--version", BALLAST_VERSION);
    return Complete(app_, words, [&]() -> std::optional<Client> {
      try {
        // For --server and the like, typed or in the environment.
        app_.parse(std::vector<std::string>(words.rbegin(), words.rend()));
      } catch (const CLI::ParseError&) {
        if (server_.empty() && app_.count("--server") > 0) return std::nullopt;
      }
      // A Tab must not start the local service.
      if (server_.empty() && !IsLocked(Home::Find().lock())) return std::nullopt;
      return Connect();
    });
  }

  // A name is looked up once, so that a second job of that name cannot change its meaning.
  absl::Status CallOnId(Client& client, CommandFunction* for_job, CommandFunction* for_sweep) {
    const absl::StatusOr<v1::Job> job = client.GetJob(AsUtf8(arguments_.id));
    if (job.ok()) {
      arguments_.id = job->id();
      return for_job(client, arguments_);
    }
    if (!absl::IsNotFound(job.status()) || for_sweep == nullptr) return job.status();
    const absl::StatusOr<v1::Sweep> sweep = client.GetSweep(AsUtf8(arguments_.id));
    if (!sweep.ok()) return absl::IsNotFound(sweep.status()) ? job.status() : sweep.status();
    arguments_.id = sweep->id();
    return for_sweep(client, arguments_);
  }

  CLI::App& Add(const char* name, const char* help, std::function<absl::Status()> action,
                CLI::App* parent = nullptr) {
    return *(parent != nullptr ? parent : &app_)
                ->add_subcommand(name, help)
                ->callback([this, action = std::move(action)] { action_ = action; });
  }

  CLI::App& Add(const char* name, const char* help, CommandFunction* function, int takes,
                CLI::App* parent = nullptr, CommandFunction* for_sweep = nullptr) {
    CLI::App& command = Add(
        name, help,
        [=, this] {
          Client client = Connect();
          return (takes & kId) == 0 ? function(client, arguments_)
                                    : CallOnId(client, function, for_sweep);
        },
        parent);
    if ((takes & kFile) != 0)
      command.add_option("FILE", arguments_.file, "The job file")->required();
    if ((takes & kId) != 0) {
      command
          .add_option(
              "ID", arguments_.id,
              for_sweep == nullptr ? "The job's id or name" : "The id or name of a job or a sweep")
          ->type_name("JOB")
          ->required();
    }
    if ((takes & kSet) != 0) {
      command.add_option("--set", arguments_.overrides, "path.to.field=VALUE; repeatable")
          ->allow_extra_args(false);
    }
    if ((takes & kJson) != 0)
      command.add_flag("--json", arguments_.json, "Print JSON, for scripts");
    return command;
  }

  void AddJobCommands() {
    Add("run", "Submit a job and follow it. Ctrl-C pauses it", RunJob, kFile | kSet).alias("train");
    CLI::App& check =
        Add("check", "Say what a job would do, and train nothing", CheckJob, kFile | kSet | kJson);
    check.add_option("--card", arguments_.card,
                     "As if each rank had this GPU: rtx4090, h100, 24GiB...");
    check.add_option("--host-memory", arguments_.host_memory, "As if the GPUs' host had this much");
    Add("submit", "Submit a job and print its id", SubmitJob, kFile | kSet);
    Add("wait", "Wait until a job ends or pauses", WaitForJob, kId | kJson, nullptr, WaitForSweep);
    Add("watch", "Follow a job until it ends or pauses", WatchJob, kId | kJson, nullptr,
        WatchSweep);
    Add("pause", "Save a job and free its slots", PauseJob, kId);
    Add("resume", "Continue a stopped job from its newest checkpoint", ResumeJob, kId | kSet)
        .add_flag("-f,--follow", arguments_.follow, "Follow it, as `watch` does");
    CLI::App& fork =
        Add("fork", "Submit a job that goes on from a step of another, and print its id", ForkJob,
            kId | kSet);
    fork.add_option("--step", arguments_.step,
                    "The last step that the two share. Default: the newest");
    fork.add_flag("-f,--follow", arguments_.follow, "Follow it, as `watch` does");
    Add("sweep", "Run the trials of a job file's `sweep` section, and name the best", RunSweep,
        kFile | kSet | kJson)
        .add_flag("-d,--detach", arguments_.detach, "Only print the sweep's id");
    CLI::App& label = Add("label", "Set or remove a job's labels", LabelJob, kId);
    label.add_option("LABEL", arguments_.labels, "NAME=VALUE");
    label.add_option("--remove", arguments_.remove, "A label's name; repeatable")
        ->allow_extra_args(false);
    Add("cancel", "End a job now, and save its newest snapshot", CancelJob, kId, nullptr,
        CancelSweep);
    CLI::App& deleting = Add("delete", "Delete a stopped job's files and history", DeleteJob, kId,
                             nullptr, DeleteSweep);
    deleting.add_flag("--files-only", arguments_.files_only, "Free the disk and keep the history");
    deleting.add_flag("-y,--yes", arguments_.yes, "Do not ask first");
    CLI::App& exporting =
        Add("export", "Write a model that transformers, PEFT or llama.cpp loads", ExportModel, kId);
    exporting
        .add_option("DIR", arguments_.folder, "A new or empty folder; for GGUF, also NAME.gguf")
        ->required();
    exporting.add_option("--format", arguments_.format, "gguf is always the whole model")
        ->check(CLI::IsMember({"safetensors", "gguf"}))
        ->capture_default_str();
    CLI::Option* step = exporting.add_option("--step", arguments_.step, "Default: the newest");
    exporting.add_flag("--best", arguments_.best, "The lowest validation loss")->excludes(step);
    exporting.add_option("--dtype", arguments_.dtype, "The weights' type; q8_0 is for GGUF")
        ->check(CLI::IsMember({"auto", "fp32", "bf16", "fp16", "q8_0"}))
        ->capture_default_str();
    exporting.add_flag("--merge", arguments_.merge, "For LoRA: the whole model, not the adapter");
    exporting
        .add_option("--merge-base", arguments_.merge_base,
                    "For a 4-bit base; default: quantized, as in training")
        ->check(CLI::IsMember({"quantized", "original"}));
    exporting.add_flag("--trust-remote-code", arguments_.trust_remote_code,
                       "Let a model's own code run here");
  }

  void AddReadingCommands() {
    CLI::App& jobs = Add("jobs", "List jobs, newest first", ListJobs, kJson);
    jobs.add_option("--state", arguments_.state, "Only those in this state");
    jobs.add_option("--name", arguments_.name, "Only those with this name");
    jobs.add_option("--user", arguments_.user, "Only this user's");
    jobs.add_option("--cause", arguments_.cause,
                    "Only those with an attempt that ended for this cause");
    jobs.add_option("--since", arguments_.since, "Only those created since, as 7d or 2026-01-31");
    jobs.add_option("--label", arguments_.labels,
                    "Only those with NAME=VALUE, or with NAME; repeatable")
        ->allow_extra_args(false);
    jobs.add_option("--where", arguments_.where,
                    "Only those with such a result, as 'validation_loss<1.2'; repeatable")
        ->allow_extra_args(false);
    jobs.add_option("--sweep", arguments_.sweep, "Only this sweep's trials");
    jobs.add_option("--sort", arguments_.sort,
                    "By a result, name or labels.NAME; highest first as --sort=-token_accuracy");
    jobs.add_option("--limit", arguments_.limit, "Default: 50, or all with --json")
        ->check(CLI::PositiveNumber);
    Add("show", "Describe a job, and why each attempt ended", ShowJob, kId | kJson, nullptr,
        ShowSweep);
    CLI::App& compare =
        Add("compare", "Put jobs' settings and results side by side", CompareJobs, kJson);
    compare.add_option("ID", arguments_.ids, "Two or more jobs' ids or names")
        ->type_name("JOB")
        ->required();
    compare.add_flag("--csv", arguments_.csv, "Print CSV")->excludes("--json");
    Add("sweeps", "List sweeps, newest first", ListSweeps, kJson);
    Add("evaluations", "List a job's evaluations, with what its model said", ListEvaluations,
        kId | kJson);
    Add("rows", "Print the text that a step trained on", PrintRows, kId | kJson)
        .add_option("--step", arguments_.step, "Default: the newest");
    Add("page", "Print a link that opens the web page, signed in", PrintPageLink, 0)
        .add_option("ID", arguments_.id, "A job's id or name")
        ->type_name("JOB");
    Add("steps", "List a job's steps", ListSteps, kId | kJson)
        .add_flag("--csv", arguments_.csv, "Print CSV")
        ->excludes("--json");
    Add("events", "List what happened to a job", ListEvents, kId | kJson);
    Add("checkpoints", "List a job's checkpoints", ListCheckpoints, kId | kJson);
    CLI::App& logs = Add("logs", "Print what a job's processes wrote", PrintLogs, kId | kJson);
    logs.add_option("--rank", arguments_.rank, "Only this rank's");
    logs.add_option("--attempt", arguments_.attempt, "Only this attempt's");
    logs.add_flag("-f,--follow", arguments_.follow, "Go on until the job ends or pauses");
    Add("nodes", "List nodes and their slots", ListNodes, kJson);
  }

  void AddOperatorCommands() {
    CLI::App& drain = Add("drain", "Give a node no new work", DrainNode, 0);
    drain.add_option("NODE", arguments_.node, "Its name")->required();
    drain.add_flag("--now", arguments_.now, "Also preempt the jobs that run there");
    Add("undrain", "Give work again to a node that was drained or set aside", UndrainNode, 0)
        .add_option("NODE", arguments_.node, "Its name")
        ->required();
    Add("forget", "Remove a node that is gone from the list", ForgetNode, 0)
        .add_option("NODE", arguments_.node, "Its name")
        ->required();
    Add("usage", "List GPU hours and stored bytes by user", ListUsage, kJson)
        .add_option("--since", arguments_.since, "Count hours from then on, as 7d or 2026-01-31");
    Add("backup", "Copy the server's database while it runs", BackUp, 0)
        .add_option("FILE", arguments_.file, "A new file, here")
        ->required();

    CLI::App* token =
        app_.add_subcommand("token", "Make, list and revoke tokens")->require_subcommand(1);
    CLI::App& create = Add("create", "Print a new token's secret", CreateToken, kJson, token);
    create.add_option("--user", arguments_.user, "Whom its jobs belong to")->required();
    create.add_option("--role", arguments_.role, "What it may do")
        ->required()
        ->check(CLI::IsMember({"reader", "submitter", "admin", "agent"}, CLI::ignore_case));
    create.add_option("--max-priority", arguments_.max_priority, "Default: 0 for a submitter");
    create.add_option("--max-slots", arguments_.max_slots, "For all its user's jobs together");
    Add("list", "List tokens, without their secrets", ListTokens, kJson, token);
    Add("revoke", "End a token, at once", RevokeToken, 0, token)
        .add_option("ID", arguments_.id, "From `token list`")
        ->required();
  }

  void AddServiceCommands() {
    CLI::App& up = Add("up", "Run a server and an agent in the foreground",
                       [this] { return Up(Home::Find(), up_); });
    const CLI::Range ports(0, 65535);
    up.add_option("--port", up_.port, "For gRPC; 0 picks a free one")->check(ports);
    up.add_option("--http-port", up_.http_port, "For the web page and /metrics; 0 picks a free one")
        ->check(ports);
    up.add_option("--cpu-slots", up_.cpu_slots, "Default: the cores, and at least 2")
        ->check(CLI::Range(0, 65536));
    up.add_option("--storage", up_.storage, "Where jobs' folders go. Default: $BALLAST_HOME/jobs")
        ->type_name("DIR");
    up.add_option("--snapshot-memory", up_.snapshot_memory,
                  "For all jobs' snapshots, such as 64GiB, or 0. Default: a quarter of the memory; "
                  "for GPU jobs, up to three");
    up.add_option("--cache-size", up_.cache_size, "Prepared data that is kept for later jobs")
        ->capture_default_str();
    up.add_option("--notify-host", up_.notify_hosts,
                  "HOST or HOST:PORT that jobs' webhooks may be on; repeatable")
        ->allow_extra_args(false);
    up.add_option("--idle-timeout", up_.idle_timeout, "Leave after this long with nothing to do");
    Add("down", "Save all jobs and stop the local server and agent", [this] {
      return server_.empty() ? Down(Home::Find())
                             : Invalid("`down` stops only the local Ballast, not ", server_, ".");
    });
  }

  CLI::App app_{"Trains models, and finishes the job whatever breaks on the way.", "ballast"};
  std::string server_;
  std::string shell_;
  Trust trust_;
  Arguments arguments_;
  UpOptions up_;
  std::function<absl::Status()> action_;
};

int Main(int argc, char** argv) {
  return std::string_view(argv[0]) == kExporterName ? RunExporter() : CommandLine().Run(argc, argv);
}

}  // namespace
}  // namespace ballast

int main(int argc, char** argv) { return ballast::Guard(ballast::Main, argc, argv); }
