// Store: the exports that nodes make.
#include "server/store/query.h"

namespace ballast {

void Store::PutExport(const v1::ExportRecord& record) {
  Query(
      "INSERT INTO exports (id, job_id, record) VALUES (?, ?, ?) ON CONFLICT (id) DO UPDATE SET "
      "record = ?3",
      record.summary().id(), record.summary().job_id(), record)
      .exec();
}

void Store::DeleteExport(const std::string& id) {
  Query("DELETE FROM exports WHERE id = ?", id).exec();
}

std::optional<v1::ExportRecord> Store::FindExport(const std::string& id) {
  return FirstOf(ParseAll<v1::ExportRecord>(Query("SELECT record FROM exports WHERE id = ?", id)));
}

std::vector<v1::ExportRecord> Store::ExportsOf(const std::string& job_id) {
  return ParseAll<v1::ExportRecord>(
      Query("SELECT record FROM exports WHERE job_id = ? ORDER BY sequence", job_id));
}

std::vector<v1::ExportRecord> Store::AllExports() {
  return ParseAll<v1::ExportRecord>(Query("SELECT record FROM exports ORDER BY sequence"));
}

}  // namespace ballast
