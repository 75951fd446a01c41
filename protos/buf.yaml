version: v2
lint:
  use:
    - STANDARD
    - COMMENT_MESSAGE
    - COMMENT_RPC
    - COMMENT_SERVICE
  except:
    - SERVICE_SUFFIX # The service is `tensord.v1.Runtime`.
breaking:
  use:
    - WIRE_JSON
