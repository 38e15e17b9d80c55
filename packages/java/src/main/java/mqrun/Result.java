package mqrun;

import com.fasterxml.jackson.databind.node.ObjectNode;
import java.io.PrintWriter;
import java.io.StringWriter;
import java.time.Duration;
import java.util.List;
import java.util.Locale;

/** What mqrun is told about one message. {@code error} and {@code delay} may be null. */
public record Result(Outcome outcome, String error, Duration delay, List<Outgoing> send) {
    public enum Outcome { ACK, RETRY, DEAD }

    static Result of(Message message) {
        synchronized (message) {
            return message.failure == null
                    ? new Result(Outcome.ACK, null, null, List.copyOf(message.followUps))
                    : failure(message, message.failure);
        }
    }

    static Result failure(Message message, Throwable error) {
        if (error instanceof Dead) {
            return new Result(Outcome.DEAD, error.getMessage(), null, List.of());
        }
        if (error instanceof Retry retry) {
            return new Result(Outcome.RETRY, error.getMessage(), retry.delay, List.of());
        }
        StringWriter trace = new StringWriter();
        error.printStackTrace(new PrintWriter(trace));
        message.log(Message.Level.ERROR, trace.toString());
        return new Result(Outcome.RETRY, error.toString(), null, List.of());
    }

    static String text(Duration duration) {
        return duration == null ? null : Math.max(0, duration.toMillis()) + "ms";
    }

    void writeTo(ObjectNode answer) {
        answer.put("outcome", outcome.name().toLowerCase(Locale.ROOT)).put("error", error).put("delay", text(delay));
        send.forEach(followUp -> answer.withArray("/send").add(followUp.fields));
    }
}
