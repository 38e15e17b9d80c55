import com.fasterxml.jackson.core.JsonFactory;
import com.fasterxml.jackson.core.StreamReadConstraints;
import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.BufferedReader;
import java.io.FileDescriptor;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.util.Map;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;

/** mqrun's worker protocol. Copy this file into your project; it needs Jackson. */
public final class MqrunWorker {
    /** {@code fields} has id, topic, tag, keys, attempt, sent_at and properties. */
    public record Message(JsonNode fields, byte[] body) {}

    /** Dead-letters the message now. Anything else that is thrown retries it. */
    public static final class Dead extends Exception {
        private static final long serialVersionUID = 1;

        public Dead(String why) {
            super(why);
        }
    }

    public interface Handler {
        void handle(Message message) throws Exception;
    }

    // Jackson's own limit on a string is below mqrun's on a body.
    private final ObjectMapper json = new ObjectMapper(JsonFactory.builder()
            .streamReadConstraints(StreamReadConstraints.builder().maxStringLength(Integer.MAX_VALUE).build())
            .build());
    private final PrintStream answers =
            new PrintStream(new FileOutputStream(FileDescriptor.out), true, StandardCharsets.UTF_8);

    /** Make it first: from here on, System.out goes to mqrun's log. */
    public MqrunWorker() {
        System.setOut(System.err);
    }

    /** Handles messages as they come, many at once, and returns when mqrun has no more. */
    public void serve(Handler handler) throws IOException {
        ExecutorService threads = Executors.newCachedThreadPool();
        try (BufferedReader input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8))) {
            say(Map.of("ready", true));
            for (String line = input.readLine(); line != null; line = input.readLine()) {
                JsonNode fields = json.readTree(line);
                threads.execute(() -> answer(fields, handler));
            }
        } finally {
            threads.shutdown();
        }
    }

    private void answer(JsonNode fields, Handler handler) {
        JsonNode delivery = fields.get("delivery");
        try {
            byte[] body = fields.has("body")
                    ? fields.get("body").asText().getBytes(StandardCharsets.UTF_8)
                    : fields.get("body_base64").binaryValue();
            handler.handle(new Message(fields, body));
            say(Map.of("delivery", delivery, "outcome", "ack"));
        } catch (Throwable error) {
            String outcome = error instanceof Dead ? "dead" : "retry";
            say(Map.of("delivery", delivery, "outcome", outcome, "error", error.toString()));
        }
    }

    private void say(Map<String, Object> fields) {
        answers.println(json.valueToTree(fields).toString());
    }
}
