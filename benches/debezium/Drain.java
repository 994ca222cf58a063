import io.debezium.embedded.Connect;
import io.debezium.engine.DebeziumEngine;
import java.util.Properties;
import java.util.concurrent.atomic.AtomicLong;

/** Counts a slot's changes with Debezium's embedded engine, unserialised, and exits at the last. */
public class Drain {
    public static void main(String[] arguments) {
        Properties settings = new Properties();
        settings.put("name", "bench");
        settings.put("topic.prefix", "bench");
        settings.put("connector.class", "io.debezium.connector.postgresql.PostgresConnector");
        settings.put("offset.storage", "org.apache.kafka.connect.storage.MemoryOffsetBackingStore");
        settings.put("database.hostname", "127.0.0.1");
        settings.put("database.port", arguments[0]);
        settings.put("database.user", "postgres");
        settings.put("database.dbname", "postgres");
        settings.put("plugin.name", "pgoutput");
        settings.put("slot.name", "contender");
        settings.put("publication.name", "everything");
        settings.put("snapshot.mode", "no_data");

        AtomicLong left = new AtomicLong(Long.parseLong(arguments[1]));
        DebeziumEngine.create(Connect.class)
                .using(settings)
                .using((succeeded, message, error) -> {
                    System.err.println(message);
                    Runtime.getRuntime().halt(1);
                })
                .notifying((changes, committer) -> {
                    if (left.addAndGet(-changes.size()) <= 0) {
                        Runtime.getRuntime().halt(0);
                    }
                })
                .build()
                .run();
    }
}
