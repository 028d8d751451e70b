version: v2
modules:
  - path: proto
lint:
  ignore: [proto/grpc]
  use: [STANDARD, COMMENT_RPC, COMMENT_SERVICE]
  # These disagree with Google's API guidelines, which the API follows.
  except:
    - ENUM_VALUE_PREFIX
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
    - RPC_RESPONSE_STANDARD_NAME
    - SERVICE_SUFFIX
