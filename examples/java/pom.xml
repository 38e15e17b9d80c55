<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <!-- Only for its versions and its runnable jar: the worker does not use Spring. -->
  <parent>
    <groupId>org.springframework.boot</groupId>
    <artifactId>spring-boot-starter-parent</artifactId>
    <version>3.5.16</version>
    <relativePath/>
  </parent>
  <groupId>mqrun.examples</groupId>
  <artifactId>java-worker</artifactId>
  <version>1</version>
  <dependencies>
    <dependency><groupId>mqrun</groupId><artifactId>mqrun-worker</artifactId><version>0.2.0</version></dependency>
  </dependencies>
  <build>
    <finalName>stock</finalName>
    <plugins>
      <plugin><groupId>org.springframework.boot</groupId><artifactId>spring-boot-maven-plugin</artifactId></plugin>
      <plugin>
        <artifactId>maven-compiler-plugin</artifactId>
        <configuration><compilerArgs><arg>-Xlint:all,-processing,-path</arg><arg>-Werror</arg></compilerArgs></configuration>
      </plugin>
    </plugins>
  </build>
</project>
