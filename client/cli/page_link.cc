#include "client/cli/page_link.h"

#include <unistd.h>

#include "client/cli/commands.h"
#include "client/cli/output.h"

namespace ballast {

namespace {

enum class Access : uint8_t { kNone, kRead, kChange };

absl::StatusOr<std::string> MakeLink(Client& client, const std::string& view, Access access) {
  ASSIGN_OR_RETURN(const std::string site, SiteOf(client));
  std::string link = absl::StrCat(site, "/#/", view);
  if (access == Access::kNone) return link;
  v1::CreateSignInCodeRequest request;
  request.set_may_change(access == Access::kChange);
  ASSIGN_OR_RETURN(const auto made, client.Call(&Client::Stub::CreateSignInCode, request));
  return absl::StrCat(link, absl::StrContains(view, '?') ? "&" : "?", "code=", made.code());
}

}  // namespace

absl::StatusOr<std::string> SiteOf(Client& client) {
  ASSIGN_OR_RETURN(const v1::Server server, client.Call(&Client::Stub::GetServer, {}));
  // The server may listen on 0.0.0.0, so its host is the one that we reached it by.
  const std::string& http = server.http_address();
  return absl::StrCat(server.tls() ? "https://" : "http://",
                      client.address().substr(0, client.address().rfind(':')),
                      http.substr(http.rfind(':')));
}

absl::StatusOr<std::string> LinkTo(Client& client, const std::string& view) {
  // Nobody asked for this link, and output is pasted and logged, so it changes nothing.
  const bool signs_in = client.is_local() || isatty(STDOUT_FILENO) != 0;
  return MakeLink(client, view, signs_in ? Access::kRead : Access::kNone);
}

absl::Status PrintPageLink(Client& client, const Arguments& arguments) {
  std::string view = "jobs";
  if (!arguments.id.empty()) {
    ASSIGN_OR_RETURN(const v1::Job job, client.GetJob(arguments.id));
    absl::StrAppend(&view, "/", job.id());
  }
  ASSIGN_OR_RETURN(const std::string link, MakeLink(client, view, Access::kChange));
  Print(link);
  return absl::OkStatus();
}

}  // namespace ballast
