# examples/spring-listener with mqrun inside its image. Build its jar, load mqrun's image, and in the repository's root:
#   docker build -f examples/container/Dockerfile -t stock:1 examples/spring-listener/target
ARG JRE=eclipse-temurin:17-jre

# The image as it is without mqrun. The other two manifests use this one: --target plain -t stock-plain:1
FROM ${JRE} AS plain
COPY stock.jar /app/
USER 10001
ENV STOCK_DB=/tmp/stock JDK_JAVA_OPTIONS=-Duser.home=/tmp
ENTRYPOINT ["java", "-jar", "/app/stock.jar"]

# The two lines that put mqrun in front. It reads ROCKETMQ_NAMESERVER, as the program did.
FROM plain
COPY --from=mqrun:0.2.0 /mqrun /usr/local/bin/mqrun
ENTRYPOINT ["mqrun", "run", "--", "java", "-jar", "/app/stock.jar"]
