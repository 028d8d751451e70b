// Store: what jobs take from each other, and the sweeps that they belong to.
#include "server/store/query.h"

namespace ballast {

void Store::PutSettings(const std::string& job_id, const v1::Settings& settings) {
  Query("DELETE FROM settings WHERE job_id = ? AND after_step >= ?", job_id, settings.after_step())
      .exec();
  Query("INSERT INTO settings VALUES (?, ?, ?)", job_id, settings.after_step(), settings).exec();
}

std::vector<v1::Settings> Store::ListSettings(const std::string& job_id) {
  return ParseAll<v1::Settings>(
      Query("SELECT record FROM settings WHERE job_id = ? ORDER BY after_step", job_id));
}

void Store::CopyHistory(const std::string& from, const std::string& to, int last_step) {
  const std::map<std::string_view, std::string_view> columns = {
      {"steps",
       "step, 0, loss, grad_norm, learning_rate, loss_scale, overflows, target_tokens, seconds, "
       "end_time, validation_loss, 0, logged, tokens, rows_seen, batch_rows, evaluation_seconds"},
      {"step_summaries",
       "step, steps, loss_sum, loss_min, loss_max, grad_norm_sum, grad_norm_max, loss_scale_min, "
       "overflows, 0, validation_loss, logged, learning_rate_sum, tokens, seconds"},
      {"evaluations", "step, record"}};
  for (const auto& [table, list] : columns) {
    Query(absl::StrCat("INSERT OR REPLACE INTO ", table, " SELECT ?, ", list, " FROM ", table,
                       " WHERE job_id = ? AND step <= ?"),
          to, from, last_step)
        .exec();
  }
}

void Store::PutLoan(const Loan& loan) {
  Query("INSERT OR REPLACE INTO loans VALUES (?, ?, ?)", loan.borrower, loan.lender,
        loan.checkpoint)
      .exec();
}

void Store::DeleteLoan(const std::string& borrower) {
  Query("DELETE FROM loans WHERE borrower = ?", borrower).exec();
}

std::vector<Loan> Store::LoansOf(const std::string& job_id) {
  auto& query = Query("SELECT * FROM loans WHERE borrower = ?1 OR lender = ?1", job_id);
  std::vector<Loan> loans;
  while (query.executeStep()) {
    loans.push_back({.borrower = query.getColumn(0),
                     .lender = query.getColumn(1),
                     .checkpoint = query.getColumn(2)});
  }
  return loans;
}

void Store::DeferDeletion(const std::string& job_id, const std::string& folder) {
  Query("INSERT OR REPLACE INTO deferred_deletions VALUES (?, ?)", job_id, folder).exec();
}

void Store::EndDeferral(const std::string& job_id) {
  Query("DELETE FROM deferred_deletions WHERE job_id = ?", job_id).exec();
}

std::optional<std::string> Store::DeferredDeletion(const std::string& job_id) {
  return FirstOf(
      TextsFrom(Query("SELECT folder FROM deferred_deletions WHERE job_id = ?", job_id)));
}

std::vector<std::string> Store::JobsInLoans() {
  return TextsFrom(Query("SELECT borrower FROM loans UNION SELECT job_id FROM deferred_deletions"));
}

void Store::PutSweep(const v1::SweepRecord& record, const std::string& request_id) {
  const v1::Sweep& sweep = record.sweep();
  Query(
      "INSERT INTO sweeps (id, request_id, name, end_time, record) VALUES (?, ?, ?, ?, ?) ON "
      "CONFLICT (id) DO UPDATE SET end_time = ?4, record = ?5",
      sweep.id(), NullUnless(!request_id.empty(), request_id), sweep.name(),
      NullUnless(sweep.has_end_time(), sweep.end_time()), record)
      .exec();
}

void Store::DeleteSweep(const std::string& id) {
  Query("DELETE FROM sweeps WHERE id = ?", id).exec();
}

std::optional<v1::SweepRecord> Store::FindSweep(const std::string& id) {
  return FirstOf(ParseAll<v1::SweepRecord>(Query("SELECT record FROM sweeps WHERE id = ?", id)));
}

std::optional<v1::SweepRecord> Store::FindSweepRequest(const std::string& request_id) {
  return FirstOf(ParseAll<v1::SweepRecord>(
      Query("SELECT record FROM sweeps WHERE request_id = ?", request_id)));
}

std::vector<std::pair<int64_t, v1::SweepRecord>> Store::ListSweeps(int64_t before, int limit) {
  auto& query =
      Query("SELECT sequence, record FROM sweeps WHERE sequence < ? ORDER BY sequence DESC LIMIT ?",
            before, limit);
  std::vector<std::pair<int64_t, v1::SweepRecord>> sweeps;
  while (query.executeStep())
    sweeps.emplace_back(query.getColumn(0).getInt64(), Parse<v1::SweepRecord>(query.getColumn(1)));
  return sweeps;
}

std::vector<v1::SweepRecord> Store::UnendedSweeps() {
  return ParseAll<v1::SweepRecord>(Query("SELECT record FROM sweeps WHERE end_time IS NULL"));
}

}  // namespace ballast
