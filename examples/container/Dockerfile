# From the repository's root: docker build -f examples/container/Dockerfile -t stock:1 .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /out

FROM python:3.12-slim-bookworm
COPY --from=build /out/bin/mqrun /usr/local/bin/
COPY packages/python/ /tmp/mqrun/
RUN pip install --no-cache-dir /tmp/mqrun
COPY examples/python/ /app/
RUN install -d -o 10001 /var/lib/mqrun
USER 10001
ENV MQRUN_CONFIG=/app/rocketmq.yaml MQRUN_STATE_DIR=/var/lib/mqrun STOCK_DB=/var/lib/mqrun/stock.db
# mqrun is PID 1: it gets the stop signal and reaps orphans. Allow it the time: docker stop -t 35
ENTRYPOINT ["mqrun"]
CMD ["run", "--log-format", "json"]
