import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import mqrun.Dead;
import mqrun.Message;
import mqrun.Outgoing;
import mqrun.Retry;
import mqrun.Worker;

/** The conformance suite's worker. Each body says what to do, and a success sends an echo of the message. */
public final class Suite {
    private static volatile boolean draining;

    private Suite() {}

    private static String verb(Message message) {
        return new String(message.body(), StandardCharsets.UTF_8);
    }

    private static void handle(Message message) throws InterruptedException {
        String verb = verb(message);
        switch (message.attempt() == 1 ? verb : "") {
            case "later" -> throw new Retry("not yet", Duration.ofSeconds(1));
            case "throw" -> throw new IllegalStateException("it broke");
            case "dead" -> throw new Dead("told to die");
            case "json" -> message.json(Map.class);
            case "drain", "hang" -> {
                message.log(Message.Level.WARN, "it waits");
                while (!(verb.equals("drain") && draining)) {
                    Thread.sleep(10);
                }
            }
            default -> { }
        }
        Outgoing echo = new Outgoing("echoes", message.body()).tag(message.tag());
        message.keys().forEach(echo::key);
        message.properties().forEach(echo::property);
        Map.of("id", message.id(), "topic", message.topic(), "attempt", message.attempt(),
                        "pid", ProcessHandle.current().pid(), "sent_at", message.sentAt().toEpochMilli())
                .forEach((name, value) -> echo.property(name, value.toString()));
        message.send(echo);
        System.out.println("{\"ready\": true} is only a print");
    }

    private static void handleBatch(List<Message> messages) throws InterruptedException {
        for (Message message : messages) {
            if (messages.size() > 1 && verb(message).equals("whole")) {
                throw new IllegalStateException("the batch broke");
            }
            try {
                handle(message);
            } catch (RuntimeException error) {
                message.fail(error);
            }
        }
    }

    public static void main(String[] args) throws Exception {
        Worker worker = new Worker()
                .onSetup(() -> System.out.println("set up"))
                .onClose(() -> System.out.println("closed"))
                .onDraining(isDraining -> {
                    System.out.println("draining is " + isDraining);
                    draining = isDraining;
                });
        if (System.getenv("BATCH") == null) {
            worker.serve(Suite::handle);
        } else {
            worker.serveBatches(Suite::handleBatch);
        }
    }
}
