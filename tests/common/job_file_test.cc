#include "common/job_file/job_file.h"

#include "absl/strings/str_replace.h"
#include "common/base/proto_json.h"
#include "tests/support.h"

namespace ballast {
namespace {

constexpr std::string_view kBase =
    "model:\n  path: org/name\ndata:\n  train: rows.jsonl\ntraining:\n  steps: 10\n";

class JobFile : public testing::Test {
 protected:
  absl::StatusOr<v1::JobSpec> Load(std::string_view text,
                                   const std::vector<std::string>& overrides = {}) {
    return LoadJobFile(scratch_.Write("job.yaml", text), overrides);
  }
  absl::StatusOr<v1::JobSpec> LoadWith(std::string_view more) {
    return Load(absl::StrCat(kBase, more));
  }

  Scratch scratch_;
};

TEST_F(JobFile, AFolderBesideTheFileWinsOverAHubNameInEveryTrial) {
  for (const char* folder : {"org/name", "mine"})
    std::filesystem::create_directories(scratch_ / folder);
  const Path file = scratch_.Write(
      "job.yaml", absl::StrCat(kBase, "sweep: {grid: {data.tokenizer: [mine, theirs]}}"));
  const v1::CreateSweepRequest sweep = LoadSweepFile(file, {}).value();
  ASSERT_EQ(sweep.trials_size(), 2);
  for (const auto& trial : sweep.trials())
    EXPECT_EQ(trial.spec().model().path(), scratch_ / "org/name");
  EXPECT_EQ(sweep.trials(0).spec().data().tokenizer(), scratch_ / "mine");
  EXPECT_EQ(sweep.trials(1).spec().data().tokenizer(), "theirs");
}

TEST_F(JobFile, EverySpellingOfANumberIsTheSameNumber) {
  for (const char* rate : {"2e-5", "2.0e-5", "2E-05", "0.00002", ".00002", "'2e-5'", "+2e-5"}) {
    EXPECT_EQ(LoadWith(absl::StrCat("optimizer: {learning_rate: ", rate, "}"))
                  .value()
                  .optimizer()
                  .learning_rate(),
              2e-5);
  }
  for (const char* size : {"1000", "1e3", "1_000", "1000.0", "01000"}) {
    EXPECT_EQ(LoadWith(absl::StrCat("  batch_size: ", size)).value().training().batch_size(), 1000);
  }
  EXPECT_EQ(LoadWith("loss_scale: {initial: 1099511627776}").value().loss_scale().initial(),
            0x1p40);
}

TEST_F(JobFile, MistakesAreNamedWithTheirLine) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"  batchsize: 4", "job.yaml:7: training.batchsize is not a field. Did you mean batch_size?"},
      {"  learning_rate: 1",
       "job.yaml:7: training.learning_rate is not a field. Did you mean optimizer.learning_rate?"},
      {"  steps: 5", "job.yaml:7: training.steps is set twice"},
      {"  batch_size: 1.5", "job.yaml:7: training.batch_size is \"1.5\""},
      {"  batch_size: 1.000", "job.yaml:7: training.batch_size is \"1.000\""},
      {"  batch_size: 1,000", "job.yaml:7: training.batch_size is \"1,000\""},
      {"  batch_size: 3000000000", "job.yaml:7: training.batch_size is \"3000000000\""},
      {"  batch_size: [4]", "job.yaml:7: training.batch_size must be a single value"},
      {"\n  batch_size: 0", "job.yaml:8: training.batch_size is 0"},
      {"  deterministic: maybe", "job.yaml:7: training.deterministic is \"maybe\""},
      {"\tseed: 1", "job.yaml:7: YAML is indented with spaces"},
      {"optimizer: {learning_rate: .nan}", "job.yaml:7: optimizer.learning_rate is \".nan\""},
      {"optimizer: adamw", "job.yaml:7: optimizer must be a set"},
      {"name: caf\xe9", "job.yaml:7: name is not UTF-8"},
      {"name:\u00a0x", "job.yaml:7: this line has a no-break space"},
      {"```", "job.yaml:7: this is a Markdown fence"},
      {"name: [", "not valid YAML"},
      {"  samples: [What is it?]", "a question mark needs quotes"},
      {"  samples: [Why? Say.]", "a question mark needs quotes"},
      {"---\nname: b", "several YAML documents"},
      {std::string(1 << 20, '#'), "larger than the limit of 256.0 KiB"},
  };
  for (const auto& [more, message] : cases)
    EXPECT_THAT(ErrorOf(LoadWith(more)), HasSubstr(message));
  EXPECT_THAT(ErrorOf(Load("# Nothing yet.\n")), HasSubstr("job.yaml is empty"));
}

TEST_F(JobFile, FilesAsEditorsSaveThemMeanTheSame) {
  const v1::JobSpec clean = Load(kBase).value();
  const std::vector<std::string> variants = {
      absl::StrCat("\xef\xbb\xbf", absl::StrReplaceAll(kBase, {{"\n", "\r\n"}})),
      absl::StrCat("---\n", kBase, "\t\n\n---\n"),
      absl::StrCat(kBase, "  epochs: null\n  seed:\noptimizer:\n"),
      absl::StrReplaceAll(ToIndentedJson(clean), {{"\n ", "\n\t"}}),
      absl::StrReplaceAll(kBase, {{"\n", "\r"}}),
      ToJson(clean),
      SpecAsYaml(clean)};
  for (const std::string& text : variants)
    EXPECT_EQ(ToJson(Load(text).value()), ToJson(clean)) << text;
}

TEST_F(JobFile, JsonEscapesMeanWhatTheyDoInJson) {
  const v1::JobSpec spec =
      Load(R"({"name": "\ud83d\uDE80 \\ud83d \u00e9\ud7a3", "model": {"path": "m"},
      "data": {"train": "t"}, "training": {"steps": 1}})")
          .value();
  EXPECT_EQ(spec.name(), "🚀 \\ud83d é힣");
}

TEST_F(JobFile, PathsStartAtTheFileAndThoseOfOverridesHere) {
  EXPECT_EQ(Load(kBase).value().model().path(), "org/name");
  ASSERT_EQ(ErrorOf(MakeFolders(scratch_ / "org/name")), "");
  const v1::JobSpec spec = Load(kBase, {"data.validation=*.txt"}).value();
  EXPECT_EQ(spec.name(), "job");
  EXPECT_EQ(spec.model().path(), scratch_ / "org/name");
  EXPECT_THAT(spec.data().train(), ElementsAre(scratch_ / "rows.jsonl"));
  EXPECT_THAT(spec.data().validation(), ElementsAre(std::filesystem::current_path() / "*.txt"));
}

TEST_F(JobFile, OverridesReplaceClearAndKeepTheirNeighbours) {
  const v1::JobSpec spec =
      Load(absl::StrCat(kBase, "  seed: 3\noptimizer: {betas: [0.1, 0.2]}"),
           {"training.steps=null", "training.epochs=2", "optimizer.betas=[0.3, 0.4]", "name=a: #1",
            "data.columns.prompt=x", "data.columns.prompt=007", "model.lora.rank=4"})
          .value();
  EXPECT_FALSE(spec.training().has_steps());
  EXPECT_EQ(spec.training().seed(), 3);
  EXPECT_THAT(spec.optimizer().betas(), ElementsAre(0.3, 0.4));
  EXPECT_EQ(spec.name(), "a: #1");
  EXPECT_EQ(spec.data().columns().at("prompt"), "007");
  EXPECT_EQ(spec.model().lora().alpha(), 8);
  EXPECT_EQ(ErrorOf(Load(kBase, {"training.step=1"})),
            "--set: training.step is not a field. Did you mean steps?");
  EXPECT_THAT(ErrorOf(Load(kBase, {"training.steps=0"})),
              testing::StartsWith("--set: training.steps is 0"));
}

TEST_F(JobFile, ACommandsWordsStayAsTypedAndItStartsBesideTheFile) {
  const v1::JobSpec spec =
      Load("command: [python, t.py, 1e-4, 007, no, '', 'a, b']\nenv: {A: 1.10, B: '', C: on}")
          .value();
  EXPECT_THAT(spec.command(), ElementsAre("python", "t.py", "1e-4", "007", "no", "", "a, b"));
  EXPECT_EQ(spec.env().at("A"), "1.10");
  EXPECT_EQ(Path(spec.workdir()) / "job.yaml", scratch_ / "job.yaml");
  EXPECT_FALSE(spec.training().has_batch_size()) << "the script has its own defaults";
  EXPECT_EQ(SpecAsYaml(Load(SpecAsYaml(spec)).value()), SpecAsYaml(spec));
  EXPECT_THAT(SpecAsYaml(ChangeSpec(spec, {"env.A=null", "env.C=off", "env.D=x"}).value()),
              HasSubstr("env:\n  B: \"\"\n  C: off\n  D: x\n"));
  EXPECT_EQ(Load("command: ./run\nworkdir: src/").value().workdir(), scratch_ / "src");
}

TEST_F(JobFile, MistakesInACommandJobAreNamedWithTheirLine) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"command: python train.py", "job.yaml:1: command must be a list"},
      {"command: [echo, {a}]", "job.yaml:1: command must be a single value. If it is text, quote"},
      {"command: ['']", "job.yaml:1: command must begin with a program"},
      {"command: [torchrun, t.py]\nresources: {ranks: 2}", "job.yaml:1: command runs once for"},
      {"command: [accelerate, launch, t.py]\nresources: {ranks: 2}", "takes accelerate launch's"},
      {"command: [/opt/bin/deepspeed, t.py]\nresources: {ranks: 2}", "takes deepspeed's place"},
      {"command: [python, -m, torch.distributed.run]\nresources: {ranks: 2}", "distributed.run's"},
      {"command: [uv, run, torchrun, t.py]\nresources: {ranks: 2}", "takes torchrun's place"},
      {"command: [sh, -c, 'cd x && A=1 torchrun t']\nresources: {ranks: 2}", "torchrun's place"},
      {"command: [a]\nenv:\n  RANK: 0", "job.yaml:3: env.RANK is set by Ballast"},
      {"command: [a]\nenv: [A=1]", "job.yaml:2: env must be a set"},
      {"command: [a]\nenv: {A=1: x}", "job.yaml:2: env has a name that is empty or holds ="},
      {"command: [a]\nmodel: {path: m}", "job.yaml:2: model is for Ballast's own trainer"},
      {"command: [a, " + std::string(128 << 10, 'x') + "]", "past the limit of 128.0 KiB"},
      {absl::StrCat(kBase, "workdir: ."), "job.yaml:7: workdir applies only to a job that has a"},
  };
  for (const auto& [text, message] : cases) EXPECT_THAT(ErrorOf(Load(text)), HasSubstr(message));
}

}  // namespace
}  // namespace ballast
