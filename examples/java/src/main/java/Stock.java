import com.fasterxml.jackson.core.JacksonException;
import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.OutputStream;
import java.nio.charset.StandardCharsets;

/** Books each order in a file. */
public final class Stock {
    private static final ObjectMapper JSON = new ObjectMapper();

    private Stock() {}

    public static void main(String[] args) throws IOException {
        MqrunWorker worker = new MqrunWorker();
        try (OutputStream bookings = new FileOutputStream(System.getenv().getOrDefault("STOCK_DB", "stock.db"), true)) {
            worker.serve(message -> {
                JsonNode order = parse(message.body());
                bookings.write((order + "\n").getBytes(StandardCharsets.UTF_8));
                System.out.println("booked " + order.path("order").asText());
            });
        }
    }

    private static JsonNode parse(byte[] body) throws IOException, MqrunWorker.Dead {
        try {
            return JSON.readTree(body);
        } catch (JacksonException error) {
            throw new MqrunWorker.Dead("not an order: " + error.getOriginalMessage());
        }
    }
}
