# Three replicas on PostgreSQL, behind HAProxy. First put `tokens` in ./secrets, where user 10001
# can read it, and set POSTGRES_PASSWORD. See docs/operations.md.
name: tensord-replicas

x-hardened: &hardened
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local

services:
  proxy:
    <<: *hardened
    image: haproxy:3.0
    environment:
      TENSORD_REPLICAS: replica
    # Loopback, since it has no TLS. To serve other machines, set TENSORD_PROXY_CERT first.
    ports:
      - "127.0.0.1:7470:7470"
      - "127.0.0.1:7471:7471"
    volumes:
      - ./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro
    depends_on:
      replica: {condition: service_healthy}
    deploy:
      resources:
        limits: {memory: 1g}

  # Each gets a volume of its own for /data, which holds only compiled programs.
  replica:
    <<: *hardened
    image: tensord:local
    build: ..
    environment:
      TENSORD_STORE: postgresql://tensord@database/tensord
      PGPASSWORD: ${POSTGRES_PASSWORD:?choose a password for the database}
      TENSORD_TOKEN_FILE: /run/secrets/tokens
      TENSORD_LOG_FORMAT: json
      TENSORD_MAX_TENANT_MEMORY: 1GiB
      TENSORD_MAX_TENANT_SESSIONS: "20000"
    volumes:
      - ./secrets:/run/secrets:ro
    networks: [default, store]
    depends_on:
      database: {condition: service_healthy}
    stop_grace_period: 40s
    deploy:
      replicas: 3
      resources:
        limits: {cpus: "2", memory: 4g, pids: 4096}

  database:
    <<: *hardened
    image: postgres:17
    user: postgres
    environment:
      POSTGRES_USER: tensord
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password for the database}
    volumes:
      - database:/var/lib/postgresql/data
    tmpfs: ["/tmp:mode=1777", "/run/postgresql:mode=1777"]
    shm_size: 256m
    networks: [store]
    healthcheck:
      # Over TCP, since the image's first start serves its socket before it is done.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=tensord]
      interval: 2s
      retries: 30

networks:
  store:
    internal: true

volumes:
  database:
