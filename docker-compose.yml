# A coordinator and three sites on demo data, over mutual TLS. See docs/deployment.md.
name: fedgen

x-confined: &confined
  user: "10001:10001"
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_signal: SIGINT

x-coordinator: &coordinator
  <<: *confined
  build: {context: ., dockerfile: server/Dockerfile}

x-server-answers: &server-answers
  test: [CMD, python, -c, "import socket; socket.create_connection(('fedgen-server', 8443), 3).close()"]
  interval: 5s
  timeout: 5s
  retries: 3
  start_period: 120s

x-site: &site
  <<: *confined
  build: {context: ., dockerfile: clients/Dockerfile}
  env_file: clients/site.env
  # The first command stands in for a site's own images.
  command:
    - sh
    - -c
    - >-
      fedgen data demo partition.clients=3 partition.scheme=by_class --client "$$SHARE"
      --export /data/images.npz --sheet /data/sheet.png &&
      exec fedgen client /kit --data /data/images.npz --state /state
      --max-epsilon "$$MAX_EPSILON" --max-delta "$$MAX_DELTA"
      --fetch /data/classifier.safetensors --timeout 600
  healthcheck: *server-answers
  depends_on:
    server: {condition: service_healthy}

services:
  provision:
    <<: *coordinator
    command: >-
      fedgen provision /kits /etc/federation.yaml ${FEDGEN_SETTINGS:-}
      --host fedgen-server --port 8443 --sites a,b,c
    network_mode: none
    volumes:
      - authority:/kits/authority
      - server-kit:/kits/server
      - a-kit:/kits/sites/a
      - b-kit:/kits/sites/b
      - c-kit:/kits/sites/c

  server:
    <<: *coordinator
    # With --stay, a site that starts again after the run still hears that its release is stored.
    command: fedgen server /kit --out /runs/demo --stay
    healthcheck: *server-answers
    depends_on:
      provision: {condition: service_completed_successfully}
    networks:
      a: {aliases: [fedgen-server]}
      b: {aliases: [fedgen-server]}
      c: {aliases: [fedgen-server]}
    volumes: ["server-kit:/kit:ro", "runs:/runs"]

  # A site's kit is writable, for the note by which it would notice the loss of its ledger.
  site-a:
    <<: *site
    environment: {SHARE: "0"}
    networks: [a]
    volumes: ["a-kit:/kit", "a-state:/state", "a-data:/data"]

  site-b:
    <<: *site
    environment: {SHARE: "1"}
    networks: [b]
    volumes: ["b-kit:/kit", "b-state:/state", "b-data:/data"]

  site-c:
    <<: *site
    environment: {SHARE: "2"}
    networks: [c]
    volumes: ["c-kit:/kit", "c-state:/state", "c-data:/data"]

# A site reaches the server, and neither another site nor the outside.
networks:
  a: {internal: true}
  b: {internal: true}
  c: {internal: true}

volumes:
  authority:
  server-kit:
  runs:
  a-kit:
  a-state:
  a-data:
  b-kit:
  b-state:
  b-data:
  c-kit:
  c-state:
  c-data:
