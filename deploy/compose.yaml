# One server, with tokens and TLS. First put `tokens`, `tls.crt` and `tls.key` in ./secrets, where
# user 10001 can read them. See docs/operations.md.
name: tensord

services:
  tensord:
    image: tensord:local
    build: ..
    restart: unless-stopped
    environment:
      TENSORD_TOKEN_FILE: /run/secrets/tokens
      TENSORD_TLS_CERT: /run/secrets/tls.crt
      TENSORD_TLS_KEY: /run/secrets/tls.key
      TENSORD_LOG_FORMAT: json
      TENSORD_MAX_TENANT_MEMORY: 2GiB
      TENSORD_MAX_TENANT_SESSIONS: "20000"
    ports:
      - "7470:7470"
      # Metrics need no token.
      - "127.0.0.1:7471:7471"
    volumes:
      - data:/data
      # The folder, since a mount of one file would miss an editor's or a renewal's new one.
      - ./secrets:/run/secrets:ro
    # The image's own check speaks gRPC, and would need a certificate for `localhost`.
    healthcheck:
      test:
        - CMD
        - python3
        - -c
        - >-
          import http.client as h; c = h.HTTPConnection('127.0.0.1', 7471);
          c.request('GET', '/readyz'); exit(c.getresponse().status != 200)
    stop_grace_period: 40s
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # The memory budget and the thread pools follow these.
    deploy:
      resources:
        limits: {cpus: "2", memory: 8g, pids: 4096}
    logging:
      driver: local

volumes:
  data:
