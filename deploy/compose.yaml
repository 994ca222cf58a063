# For trying walden out. The passwords are public, so every port stays on loopback.
name: walden

services:
  postgres:
    image: postgres:18
    command: [postgres, -c, wal_level=logical, -c, max_slot_wal_keep_size=10GB]
    environment:
      POSTGRES_DB: shop
      POSTGRES_PASSWORD: example
    configs:
      - { source: shop, target: /docker-entrypoint-initdb.d/shop.sql }
    ports: ["127.0.0.1:5432:5432"]
    volumes: ["postgres:/var/lib/postgresql"]
    healthcheck:
      # Over TCP, which the server that only initialises the database does not listen on.
      test: [CMD, pg_isready, --host, 127.0.0.1]
      interval: 2s
      retries: 30

  minio:
    image: minio/minio:RELEASE.2025-01-20T14-49-07Z
    # A folder that is there at the first start becomes a bucket.
    entrypoint: [sh, -c, mkdir -p /data/lake && exec minio server /data]
    environment:
      MINIO_ROOT_USER: walden
      MINIO_ROOT_PASSWORD: example-secret
      MINIO_UPDATE: "off"
      MC_UPDATE: "off"
    ports: ["127.0.0.1:9000:9000"]
    volumes: ["minio:/data"]
    healthcheck:
      test: [CMD, mc, ready, local]
      interval: 2s
      retries: 30

  walden:
    build: { context: .., dockerfile: deploy/Dockerfile }
    command: [run, --listen, "0.0.0.0:9187"]
    environment:
      WALDEN_SOURCE: postgres://postgres:example@postgres/shop
      WALDEN_ARCHIVE: s3://lake/shop
      WALDEN_FLUSH_INTERVAL: 5s
      AWS_ENDPOINT_URL: http://minio:9000
      AWS_ALLOW_HTTP: "true"
      AWS_REGION: us-east-1
      AWS_ACCESS_KEY_ID: walden
      AWS_SECRET_ACCESS_KEY: example-secret
    ports: ["127.0.0.1:9187:9187"]
    # Bounded, because Docker cannot tell exit 1 from 2 and 3, which a retry does not help.
    restart: on-failure:5
    stop_grace_period: 1m
    depends_on:
      postgres: { condition: service_healthy }
      minio: { condition: service_healthy }

configs:
  shop:
    content: |
      create table orders (id bigint generated always as identity primary key, item text not null);
      insert into orders (item) values ('kettle');

volumes:
  postgres:
  minio:
