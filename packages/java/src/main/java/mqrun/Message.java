package mqrun;

import com.fasterxml.jackson.core.JsonFactory;
import com.fasterxml.jackson.core.StreamReadConstraints;
import com.fasterxml.jackson.databind.DeserializationFeature;
import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.exc.InvalidDefinitionException;
import com.fasterxml.jackson.databind.node.ObjectNode;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.charset.CharacterCodingException;
import java.nio.charset.StandardCharsets;
import java.time.Instant;
import java.util.ArrayList;
import java.util.Base64;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.function.BiConsumer;

/** One message, as a handler gets it. */
public final class Message {
    /** That of a log event. */
    public enum Level { DEBUG, INFO, WARN, ERROR }

    static final ObjectMapper JSON = new ObjectMapper(factory()).disable(DeserializationFeature.FAIL_ON_UNKNOWN_PROPERTIES);

    final List<Outgoing> followUps = new ArrayList<>();
    Throwable failure;
    private final JsonNode fields;
    private final byte[] body;
    private final BiConsumer<Level, String> log;

    /** From 2.15, Jackson has a limit on a string, which is below mqrun's on a body. */
    private static JsonFactory factory() {
        try {
            StreamReadConstraints unlimited = StreamReadConstraints.builder().maxStringLength(Integer.MAX_VALUE).build();
            return JsonFactory.builder().streamReadConstraints(unlimited).build();
        } catch (NoClassDefFoundError hasNoLimit) {
            return new JsonFactory();
        }
    }

    Message(JsonNode fields, BiConsumer<Level, String> log) {
        this.fields = fields;
        this.log = log;
        this.body = fields.has("body")
                ? fields.get("body").asText().getBytes(StandardCharsets.UTF_8)
                : Base64.getDecoder().decode(fields.get("body_base64").asText());
    }

    /** For a unit test. */
    public static Message of(String body) {
        return of(new Outgoing("test", body), 1);
    }

    /** For a unit test that needs a tag, keys, properties or a later attempt. */
    public static Message of(Outgoing sent, int attempt) {
        ObjectNode fields = sent.fields.deepCopy();
        fields.put("id", "test").put("attempt", attempt).put("sent_at", Instant.now().toString());
        return new Message(fields, (level, text) -> System.out.println(text));
    }

    /** The producer's id, which stays the same across retries. */
    public String id() {
        return fields.get("id").asText();
    }

    public String topic() {
        return fields.get("topic").asText();
    }

    /** Null if it has none. */
    public String tag() {
        return fields.path("tag").textValue();
    }

    public List<String> keys() {
        List<String> keys = new ArrayList<>();
        fields.path("keys").forEach(key -> keys.add(key.asText()));
        return keys;
    }

    /** 1 at first, and one more on each retry. */
    public int attempt() {
        return fields.get("attempt").asInt();
    }

    public Instant sentAt() {
        return Instant.parse(fields.get("sent_at").asText());
    }

    public Map<String, String> properties() {
        Map<String, String> all = new LinkedHashMap<>();
        fields.path("properties").properties().forEach(one -> all.put(one.getKey(), one.getValue().asText()));
        return all;
    }

    public byte[] body() {
        return body.clone();
    }

    /** The body as text. Throws {@link Dead} if it is not UTF-8, since no retry would change it. */
    public String text() {
        try {
            return StandardCharsets.UTF_8.newDecoder().decode(ByteBuffer.wrap(body)).toString();
        } catch (CharacterCodingException error) {
            throw new Dead("the body is not UTF-8", error);
        }
    }

    /** The body as JSON, without the fields that the type lacks. Throws {@link Dead} if it does not fit. */
    public <T> T json(Class<T> type) {
        try {
            return JSON.readValue(body, type);
        } catch (InvalidDefinitionException error) {
            // The fault is the program's, and a later version of it may read the message.
            throw new IllegalArgumentException(error);
        } catch (IOException error) {
            throw new Dead("the body is not the expected JSON: " + error.getMessage(), error);
        }
    }

    /** Has mqrun send this once the handler has succeeded, and before the ack. */
    public synchronized void send(Outgoing followUp) {
        followUps.add(followUp);
    }

    /** In a batch, fails this message alone, as if its handler had thrown this. */
    public synchronized void fail(Throwable error) {
        failure = Objects.requireNonNull(error);
    }

    /** Writes one event to mqrun's log, with this message's id. */
    public void log(Level level, String text) {
        log.accept(level, text);
    }

    public void log(String text) {
        log(Level.INFO, text);
    }
}
