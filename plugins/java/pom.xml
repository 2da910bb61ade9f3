<?xml version="1.0" encoding="UTF-8"?>
<!-- Compiles the class ${main}, from the sources under src/, into target/${main}.wasm, which weir.Exports then mends. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>local</groupId>
  <artifactId>viflet</artifactId>
  <version>1</version>

  <properties>
    <main>Viflet</main>
    <!-- True saves a third of the size, but an exception then logs no stack trace. -->
    <small>false</small>
    <!-- The last version with a WASI target. -->
    <teavm.version>0.13.1</teavm.version>
    <maven.compiler.release>17</maven.compiler.release>
    <project.build.sourceEncoding>UTF-8</project.build.sourceEncoding>
  </properties>

  <dependencies>
    <dependency>
      <groupId>org.teavm</groupId>
      <artifactId>teavm-classlib</artifactId>
      <version>${teavm.version}</version>
    </dependency>
    <dependency>
      <groupId>org.teavm</groupId>
      <artifactId>teavm-interop</artifactId>
      <version>${teavm.version}</version>
    </dependency>
    <!-- It holds the collector and the rest of the runtime. -->
    <dependency>
      <groupId>org.teavm</groupId>
      <artifactId>teavm-core</artifactId>
      <version>${teavm.version}</version>
    </dependency>
  </dependencies>

  <build>
    <sourceDirectory>src</sourceDirectory>
    <defaultGoal>compiler:compile org.teavm:teavm-maven-plugin:compile</defaultGoal>
    <plugins>
      <plugin>
        <artifactId>maven-compiler-plugin</artifactId>
        <version>3.13.0</version>
      </plugin>
      <plugin>
        <groupId>org.teavm</groupId>
        <artifactId>teavm-maven-plugin</artifactId>
        <version>${teavm.version}</version>
        <configuration>
          <mainClass>weir.Weir</mainClass>
          <classesToPreserve>${main}</classesToPreserve>
          <targetType>WEBASSEMBLY_WASI</targetType>
          <targetDirectory>${project.build.directory}</targetDirectory>
          <targetFileName>${main}.wasm</targetFileName>
          <optimizationLevel>FULL</optimizationLevel>
          <minifying>${small}</minifying>
          <!-- In MiB. A collection must fit into one call, so the heap is small and does not grow. -->
          <minHeapSize>1</minHeapSize>
          <maxHeapSize>1</maxHeapSize>
        </configuration>
      </plugin>
    </plugins>
  </build>
</project>
